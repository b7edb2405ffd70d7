"""What `verify` runs for each fix: a request with its fault, against a known value or a sound request."""

import asyncio
import base64
import contextlib
import importlib.util
import re
import struct
import sys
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


def short_videos(fixed: Fixed) -> None:
    first, second = (picture(112, 112, seed) for seed in range(2))
    with fixed("glm46v") as processor:
        clip = encode_image(first, "GIF", save_all=True, append_images=[second], duration=30)
        assert_identical(parts.grids(processor.prepared(videos=[clip])), [[1, 8, 8]], "the grid")


def mirrored_videos(fixed: Fixed) -> None:
    clip = resources.files(__package__).joinpath("clip.mp4").read_bytes()
    at = clip.rindex(b"tkhd") + 44  # the first number of its matrix
    with fixed("glm4v") as processor:
        results = [
            processor.prepared(videos=[one]) for one in (clip, clip[:at] + b"\xff\xff" + clip[at + 2 :])
        ]
    plain, mirrored = (one["items"][0]["feature"].view(-1, 3, 2, 14, 14) for one in results)
    corner = 2 * parts.grids(results[0])[0][2] - 3  # the last image patch of the first row
    if (mirrored[0].flip(-1) - plain[corner]).abs().max() > 0.1:
        raise AssertionError("the video is not mirrored")


def pixel_shape(fixed: Fixed) -> None:
    with fixed("qwen2_vl") as processor:
        result = processor.prepared([encode_image(picture(280, 140), "TIFF", dpi=(200, 100))])
    assert_identical(parts.grids(result), [[1, 20, 20]], "the grid")


def upright_photos(fixed: Fixed) -> None:
    tags = struct.pack("<HHI4sHHI4s", 274, 3, 1, b"\6", 282, 2, 3, b"72")  # the second should be a number
    with fixed("qwen2_vl") as processor:
        photo = encode_image(picture(280, 140), "WEBP", exif=b"II*\0\x08\0\0\0\2\0" + tags + bytes(4))
        assert_identical(parts.grids(processor.prepared([photo])), [[1, 20, 10]], "the grid")


def _assert_refused(processor: parts.Processor, image: bytes, cause: str) -> None:
    try:
        processor.prepared([image])
    except ValueError as error:
        return assert_identical(cause in str(error), True, f"that {error!r} names the cause")
    raise AssertionError(f"{cause} went unnoticed")


def tiff_pages(fixed: Fixed) -> None:
    scan = encode_image(picture(64, 64), "TIFF", save_all=True, append_images=[picture(64, 64, 1)])
    with fixed("qwen2_vl") as processor:
        assert_identical(len(processor.prepared([scan])["items"]), 2, "the number of pages")


def heic_photos(fixed: Fixed) -> None:
    with fixed("qwen2_vl") as processor, mock.patch.dict(sys.modules, pillow_heif=None):
        _assert_refused(processor, b"\0\0\0\x10ftypheic\0\0\0\0", "pillow-heif")


def loose_base64(fixed: Fixed) -> None:
    [image] = _png(picture(64, 64))
    clean = _stock("qwen2_vl", [image])
    with fixed("qwen2_vl") as processor:
        assert_identical(
            processor.prepared([f"data:image/png;base64,{base64.encodebytes(image).decode()}"]), clean
        )


def animated_webp(fixed: Fixed) -> None:
    first, *rest = (picture(112, 112, seed) for seed in range(4))
    clip = encode_image(first, "WEBP", save_all=True, append_images=rest, duration=500)
    with fixed("qwen3_vl") as processor:
        assert_identical(_stamps(processor, clip), ["0.2", "1.2"], "the times")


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
        *(qwen2_video_frames, own_ids, trimmed_videos, short_videos, mirrored_videos, pixel_shape),
        *(upright_photos, tiff_pages, heic_photos, loose_base64, animated_webp),
    )
} | {f"the fix {check.__name__}": check for check in (rotary_angles, aligned_corners, fresh_embeddings)}
