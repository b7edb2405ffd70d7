"""Qwen's video decoding and first resize: off the event loop, and streamed on a CPU."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.frames import copy_frame
from sglang_vl_fastpath.ops.pixels import allocate
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import Prepared, Recipe, is_reader
from sglang_vl_fastpath.patches.frontend.clips import Clip, can_stream, on_gpu

_UNCOUNTED_CLIPS = 2  # at once, if they are not admitted, or held whole. Stock decodes one at a time
_MOST_PIXELS_A_RESIZE = 16 << 20


async def decode(
    site: Site,
    vr: upstream.Reader,
    recipe: Recipe | None,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Prepared:
    claim, streaming = job.current().claim, site.patch.sibling("qwen_video_stream")
    if streaming and not can_stream(vr):
        streaming.step_aside("the video is not a clip that torchcodec decodes on the CPU")
        streaming = None
    leaves_the_loop = streaming or site.patch.sibling("qwen_media")
    if not is_reader(vr) or (on_gpu(vr) and claim is None) or not leaves_the_loop:
        with job.timing(video=1):
            return recipe.prepare(vr, *args, **kwargs) if recipe else await site.original(vr, *args, **kwargs)

    def stock(reader: upstream.Reader) -> Prepared:
        if recipe:
            return recipe.prepare(reader, *args, **kwargs)
        return asyncio.run(site.original(reader, *args, **kwargs))  # it is async in name only

    if claim and on_gpu(vr):  # all video work on the GPU shares the processor's thread
        return await claim.run(lambda processor: _timed(functools.partial(stock, vr)))
    work, at_once = functools.partial(stock, vr), _UNCOUNTED_CLIPS
    if streaming:
        streaming.ran()
        interpolation = recipe.interpolation if recipe else InterpolationMode.BILINEAR
        work = functools.partial(_stream, stock, Clip(vr, streaming), interpolation)
        at_once = claim.workers.decodes_at_once if claim else at_once
    return await asyncio.wrap_future(_pool(at_once).submit(copy_context().run, _timed, work))


def _timed(work: Callable[[], Prepared]) -> Prepared:
    with job.timing(video=1):
        return work()


@functools.cache
def _pool(size: int) -> Executor:
    """Apart from SGLang's loader threads, so that an image need not wait behind videos."""
    return ThreadPoolExecutor(size, thread_name_prefix="fastpath-video")


def _stream(
    stock: Callable[[upstream.Reader], Prepared], clip: Clip, interpolation: InterpolationMode
) -> Prepared:
    planned, metadata = stock(clip.dry_reader())
    count, channels, height, width = planned.shape

    def transform(frames: list[torch.Tensor]) -> torch.Tensor:
        planes = np.empty((len(frames), channels, *frames[0].shape[:2]), np.uint8)
        for target, frame in zip(planes, frames):
            copy_frame(target, frame.numpy().transpose(2, 0, 1))
        return resize(torch.from_numpy(planes), [height, width], interpolation=interpolation)

    # Each step of this float resize wakes every OpenMP thread, so more threads get more frames at a time.
    batch = max(min(torch.get_num_threads() // 2, _MOST_PIXELS_A_RESIZE // clip.frame_pixels), 1)
    out = allocate((count, height, width, channels), torch.uint8).permute(0, 3, 1, 2)
    return clip.fill(out, transform, batch), metadata
