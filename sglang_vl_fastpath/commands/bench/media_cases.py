"""Cases of SGLang's and transformers' processors."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sglang_vl_fastpath.commands.bench.peers import STOCK, has_sglang
from sglang_vl_fastpath.commands.bench.timing import OURS, Case, Side
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, join_clips, mp4_clip, picture

# These cases send the same media in every round, and compare values and hashes with stock's.
_UNCACHED = "on,-fixes,-media_cache,-byte_pixels,-chat_prefix"


def _pixels_patch(family: str) -> str:
    return f"{FAMILIES[family].processor.prefix}_pixels"


def _main_patch(family: str, has_video: bool, device: torch.device) -> str:
    """On a GPU, stock prepares the pixels there, except those of some families' videos."""
    if device.type == "cpu" or (has_video and FAMILIES[family].prepares_video_on_cpu):
        return _pixels_patch(family)
    prefix = FAMILIES[family].processor.prefix
    return (
        f"{prefix}_media" if has_video else "qwen3_image_mrope" if family == "qwen3_vl" else f"{prefix}_mrope"
    )


def image_processor(device: torch.device) -> Iterator[Case]:
    """From a decoded image to float32 patches on the CPU, against transformers' whole call."""
    if not has_sglang():
        return
    from sglang_vl_fastpath.processor import patchify, setup
    from sglang_vl_fastpath.processor.context import Placement
    from sglang_vl_fastpath.processor.image import decode
    from sglang_vl_fastpath.processor.types import LoadedMedia, MediaRequest, PlannedItem

    def stock(processor: Any, image: Any) -> torch.Tensor:
        return processor._processor.image_processor([image], return_tensors="pt")["pixel_values"]

    def ours(processor: Any, image: Any) -> torch.Tensor:
        switches = processor.fastpath_switches().without("byte_pixels")
        ctx = replace(
            setup.artifact_context(processor.fastpath, processor, switches),
            placement=Placement({"image": None}),
        )
        planned = decode.probe_and_plan(ctx, "", LoadedMedia(MediaRequest("image", 0, image, image), image))
        return patchify.patchify_images(ctx, [PlannedItem(planned.media, "", planned.plan, image, False)])[
            0
        ].feature

    for family in ("qwen2_5_vl", "qwen3_vl", "glm4v"):
        with parts.setting(_UNCACHED):
            processor = parts.Processor(family)
        CPU_KERNEL.build(torch.float32.itemsize, processor.family.patch_size)
        for width, height in ((640, 480), (1920, 1080), (4032, 3024)):
            given = processor.sglang, picture(width, height)
            sides = {
                STOCK: Side(partial(stock, *given)),
                OURS: Side(partial(ours, *given), _pixels_patch(family)),
            }
            yield Case("image_processor", f"{family}, {width}x{height}", sides)
        processor.close()


def media_processor(device: torch.device) -> Iterator[Case]:
    """SGLang's whole preparation of a request, from files to hashed features, at two sizes."""
    if not has_sglang():
        return
    part = mp4_clip(640, 360, 180)
    requests = {f"{6 * n} s of 360p": {"videos": [join_clips(*[part] * n)]} for n in (1, 10)}
    requests |= {
        f"{n} images of 720p": {"images": [encode_image(picture(1280, 720, i)) for i in range(n)]}
        for n in (3, 30)
    }
    for family in ("qwen3_vl", "glm4v"):
        with parts.setting(_UNCACHED):
            ours = parts.Processor(family)
        stock = parts.Processor(family)
        for size, media in requests.items():
            sides = {STOCK: Side(partial(stock.prepared, **media))}
            sides[OURS] = Side(
                partial(ours.prepared, **media), _main_patch(family, "videos" in media, device)
            )
            yield Case("media_processor", f"{family}, {size}", sides, with_memory=True)
        ours.close()
        stock.close()


def short_behind_long(device: torch.device) -> Iterator[Case]:
    """How long a 1 s clip takes to prepare when it arrives 1.5 s after two 60 s clips."""
    if not has_sglang():
        return
    short, long = mp4_clip(640, 360, 30), join_clips(*[mp4_clip(1280, 720, 60)] * 30)
    others = [0.0]  # the seconds that were not the short clip's

    async def send(processor: parts.Processor) -> list[int]:
        prompt = processor.family.prompt(videos=1)
        ahead = [asyncio.create_task(processor.process(prompt, videos=[long])) for _ in range(2)]
        await asyncio.sleep(1.5)
        output = await processor.process(prompt, videos=[short])
        done = time.perf_counter()
        await asyncio.gather(*ahead)
        others[0] += 1.5 + time.perf_counter() - done
        return output.input_ids

    with parts.setting(_UNCACHED):
        ours = parts.Processor("glm4v")
    with contextlib.closing(ours), contextlib.closing(parts.Processor("glm4v")) as stock:
        sides = {
            STOCK: Side(lambda: asyncio.run(send(stock))),
            OURS: Side(lambda: asyncio.run(send(ours)), "glm_media"),
        }
        yield Case("short_behind_long", "glm4v, 1 s of 360p", sides, excluded=lambda: others[0])
