"""What `verify` runs for each fix: a request with its fault, against a known value or a sound request."""

import asyncio
import contextlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from sglang_vl_fastpath.commands.verify.patched import Patched, is_applied
from sglang_vl_fastpath.commands.verify.scheduler_checks import fresh_embeddings
from sglang_vl_fastpath.commands.verify.tower_checks import aligned_corners, rotary_angles
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, picture

Fixed = Callable[..., contextlib.AbstractContextManager[parts.Processor]]
_ONE_STREAM = ("reordered.avi", "reordered.mp4")


def _stock(family: str, *request: Any) -> dict[str, Any]:
    with contextlib.closing(parts.Processor(family)) as processor:
        return processor.prepared(*request)


def _png(image: Image.Image) -> list[bytes]:
    return [encode_image(image, "PNG")]


def video_time(fixed: Fixed) -> None:
    with fixed("qwen2_5_vl") as processor:
        result = processor.prepared(videos=[gif_clip(56, 56, 32)])  # 8 seconds
    [(first, last)] = result["items"][0]["offsets"]
    times = result["positions"][0][0, first : last + 1]
    assert_identical((times - times[0]).unique().tolist(), list(range(0, 16, 2)), "the time ids")


def clear_background(fixed: Fixed) -> None:
    white = _stock("qwen2_5_vl", _png(Image.new("RGB", (64, 64), "white")))
    with fixed("qwen2_5_vl") as processor:
        assert_identical(processor.prepared(_png(Image.new("RGBA", (64, 64)))), white)


def deep_grey(fixed: Fixed) -> None:
    ramp = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    top_bits = _stock("glm4v", _png(Image.fromarray((ramp >> 8).astype(np.uint8))))
    with fixed("glm4v") as processor:
        assert_identical(processor.prepared(_png(Image.fromarray(ramp))), top_bits)


def request_options(fixed: Fixed) -> None:
    with fixed("qwen3_vl") as processor:
        result = processor.prepared(_png(picture(640, 480)), images_config={"max_pixels": 100000})
    assert_identical(parts.grids(result), [[1, 16, 22]], "the grid")


def long_videos(fixed: Fixed) -> None:
    """Under a limit so low that a short clip passes it. GLM's video is streamed on every device."""
    if not importlib.util.find_spec("sglang.srt.multimodal.media_budget"):
        return  # SGLang 0.5 has no such limit
    from sglang.srt.multimodal import media_budget

    clip, config = gif_clip(640, 480, 12), {"video": {"max_tokens_per_frame": 16}}
    with contextlib.closing(parts.Processor("glm4v", mm_process_config=config)) as processor:
        unlimited = processor.prepared(videos=[clip])
    with (
        mock.patch.object(media_budget, "MAX_DECODED_BYTES", 640 * 480 * 3 * 3),
        mock.patch("os.cpu_count", return_value=2),  # each decoder holds a frame
        fixed("glm4v", mm_process_config=config) as processor,
    ):
        assert_identical(processor.prepared(videos=[clip]), unlimited)


def qwen3_video_size(fixed: Fixed) -> None:
    with fixed("qwen3_vl") as processor:
        result = processor.prepared(videos=[gif_clip(1280, 720, 4)])
    assert_identical(parts.grids(result), [[2, 40, 72]], "the grid")


def qwen2_video_frames(fixed: Fixed) -> None:
    """Of six frames, rounding picks the third where truncating picks the second."""
    frames = [picture(336, 336, seed).quantize(16) for seed in range(6)]

    def clip(*numbers: int) -> list[bytes]:
        first, *rest = (frames[number] for number in numbers)
        return [encode_image(first, "GIF", save_all=True, append_images=rest, duration=200)]

    expected = _stock("qwen2_vl", [], clip(0, 2, 3, 5))
    with fixed("qwen2_vl") as processor:
        assert_identical(processor.prepared(videos=clip(*range(6))), expected)


def own_ids(fixed: Fixed) -> None:
    with fixed("glm4v") as processor:
        encode = processor.sglang._tokenizer.encode
        ids = encode(processor.family.prompt(1) + "é")[:-1]  # half of the character
        assert_identical(processor.prepared(_png(picture(64, 64)), text=ids)["input_ids"][-3:], ids[-3:])


def trimmed_videos(fixed: Fixed) -> None:
    clip = resources.files(__package__).joinpath("trimmed.mkv").read_bytes()  # 4.5 seconds
    with fixed("qwen3_vl") as processor:
        assert_identical(_stamps(processor, clip), ["0.3", "1.5", "2.8", "4.1"], "the times")


def _stamps(processor: parts.Processor, clip: bytes) -> list[str]:
    text = processor.sglang._tokenizer.decode(processor.prepared(videos=[clip])["input_ids"])
    return re.findall(r"<([\d.]+) seconds>", text)


def thin_videos(fixed: Fixed) -> None:
    config = {"video": {"max_pixels": 25088, "min_pixels": 3136}}
    with fixed("qwen2_5_vl", mm_process_config=config) as processor:
        result = processor.prepared(videos=[gif_clip(1400, 30, 4)])
    assert_identical(parts.grids(result), [[2, 2, 76]], "the grid")


def image_tag(fixed: Fixed) -> None:
    with fixed("qwen2_5_vl") as processor:
        result = processor.prepared(_png(picture(64, 64)), text=processor.family.prompt(1) + "<image>")
        assert_identical(processor.sglang._tokenizer.decode(result["input_ids"])[-7:], "<image>", "the end")


def expanded_ids(fixed: Fixed) -> None:
    image = _png(picture(100, 80))
    with_one_pad = _stock("qwen2_5_vl", image)
    with fixed("qwen2_5_vl") as processor:
        assert_identical(processor.prepared(image, text=with_one_pad["input_ids"]), with_one_pad)


def frame_lists(fixed: Fixed) -> None:
    with fixed("qwen3_vl") as processor:
        result = processor.prepared(videos=[[picture(96, 64, seed) for seed in range(8)]])
    assert_identical(parts.grids(result), [[4, 20, 28]], "the grid")


def frame_order(fixed: Fixed) -> None:
    """The two files hold the same stream, which has B-frames. GLM decodes both on the CPU, on any host."""
    in_avi, in_mp4 = (resources.files(__package__).joinpath(name).read_bytes() for name in _ONE_STREAM)
    stock = _stock("glm4v", [], [in_mp4])
    with fixed("glm4v") as processor:
        assert_identical(processor.prepared(videos=[in_avi]), stock)


def frame_times(fixed: Fixed) -> None:
    first, *rest = (picture(112, 112, seed) for seed in range(4))
    clip = encode_image(first, "GIF", save_all=True, append_images=rest, duration=[200, 200, 3000, 200])
    with fixed("qwen3_vl") as processor:
        assert_identical(_stamps(processor, clip), ["0.1", "1.9"], "the times")


def single_frame(fixed: Fixed) -> None:
    with fixed("qwen2_vl") as processor:
        result = processor.prepared(videos=[encode_image(picture(336, 336), "GIF")])
    assert_identical(parts.grids(result), [[1, 24, 24]], "the grid")


def glm_server_limits(fixed: Fixed) -> None:
    with fixed("glm4v", mm_process_config={"image": {"max_pixels": 100000}}) as processor:
        assert_identical(parts.grids(processor.prepared(_png(picture(640, 480)))), [[1, 18, 26]], "the grid")


def dropped_media(fixed: Fixed) -> None:
    with fixed("qwen2_vl") as processor, contextlib.suppress(ValueError):
        processor.prepared(_png(picture(64, 64)) * 2, text=processor.family.prompt(1))
        raise AssertionError("an image without a placeholder was accepted")


def fallback_positions(fixed: Fixed) -> None:
    images = [*_png(picture(200, 120)), *_png(picture(120, 150))]
    with fixed("glm4v") as processor:
        output = asyncio.run(processor.process(processor.family.prompt(2), images))
        positions, _ = processor.sglang.compute_mrope_positions(output.input_ids, output.mm_items)
        assert_identical(positions, output.mrope_positions, "the positions")


def _run(check: Callable[[Fixed], None], patched: Patched) -> None:
    @contextlib.contextmanager
    def fixed(family: str, **options: Any) -> Iterator[parts.Processor]:
        # Without bytes, so that hashes too can be compared with those of a sound request in stock.
        with (
            patched("-byte_pixels", fix=check.__name__),
            contextlib.closing(parts.Processor(family, **options)) as processor,
        ):
            if not is_applied(check.__name__):
                raise _NotApplied
            yield processor

    if patched.selects(check.__name__):
        with contextlib.suppress(_NotApplied):
            check(fixed)


class _NotApplied(Exception):
    """The installed SGLang is not one that the fix was written for."""


FIX_CHECKS: dict[str, Callable[[Patched], None]] = {
    f"the fix {check.__name__}": partial(_run, check)
    for check in (
        *(video_time, clear_background, deep_grey, request_options, long_videos, qwen3_video_size),
        *(thin_videos, image_tag, expanded_ids, frame_lists, dropped_media, fallback_positions),
        *(frame_order, frame_times, single_frame, glm_server_limits),
        *(qwen2_video_frames, own_ids, trimmed_videos),
    )
} | {f"the fix {check.__name__}": check for check in (rotary_angles, aligned_corners, fresh_embeddings)}
