"""Qwen's video decoding and first resize: off the event loop, and streamed on a CPU."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize

from sglang_vl_fastpath.ops.patchify import allocate
from sglang_vl_fastpath.patches.clips import Clip, can_stream, on_gpu
from sglang_vl_fastpath.patches.workers import MIN_VIDEO_SLOTS, current_job, run_in
from sglang_vl_fastpath.patching.sites import Site

# Apart from the processor's workers, so that images need not wait behind a video.
_cpu_pool = ThreadPoolExecutor(MIN_VIDEO_SLOTS, thread_name_prefix="fastpath-video")


async def preprocess_video(site: Site, vr: Any, *args: Any, **kwargs: Any) -> Any:
    job = current_job.get()
    if not hasattr(vr, "get_frames_as_tensor") or (on_gpu(vr) and job is None):
        return await site.original(vr, *args, **kwargs)

    def stock(reader: Any) -> Any:
        return asyncio.run(site.original(reader, *args, **kwargs))  # it is async in name only

    if job is not None and on_gpu(vr):  # all work on the GPU shares the processor's thread
        return await run_in(job.workers.pool, lambda: stock(vr))
    streaming = site.patch.sibling("qwen_video_stream")
    if streaming is None or not can_stream(vr):
        return await run_in(_cpu_pool, lambda: stock(vr))
    streaming.ran()
    return await run_in(_cpu_pool, lambda: _stream(stock, Clip(vr)))


def _stream(stock: Callable[[Any], Any], clip: Clip) -> tuple[torch.Tensor, Any]:
    planned, metadata = stock(clip.dry_reader())
    count, channels, height, width = planned.shape

    def transform(frame: torch.Tensor) -> torch.Tensor:
        planes = frame.permute(0, 3, 1, 2).contiguous()
        return resize(planes, [height, width], interpolation=InterpolationMode.BILINEAR)

    out = allocate((count, height, width, channels), planned.dtype).permute(0, 3, 1, 2)
    return clip.fill(out, transform), metadata
