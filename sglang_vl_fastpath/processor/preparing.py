"""Takes planned items through their decoding and resizing, each stage on the thread that suits its device."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial

from sglang_vl_fastpath.processor import patchify
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.early.prefill import EarlyPrefill
from sglang_vl_fastpath.processor.image import decode as image_decode
from sglang_vl_fastpath.processor.output import finish
from sglang_vl_fastpath.processor.types import PlannedItem, PreparedItem
from sglang_vl_fastpath.processor.video import decode as video_decode
from sglang_vl_fastpath.processor.video import steps
from sglang_vl_fastpath.processor.video.probe import VideoHandle


async def prepare_items(
    ctx: RequestContext,
    planned: Sequence[PlannedItem],
    lists: Sequence[steps.SteppedList],
    early: EarlyPrefill | None,
) -> list[PreparedItem]:
    """Returns a prepared item for each planned one. Some of those may be steps of the `lists`."""
    images = [item for item in planned if item.plan.kind == "image"]
    merged = steps.merge(planned, lists)
    step_keys = {step.key for _, own_steps in merged for step in own_steps}
    videos = [item for item in planned if item.plan.kind == "video" and item.key not in step_keys]
    all_videos = [*videos, *(video for video, _ in merged)]
    # The images are decoded first, so that a damaged one is refused before the videos have cost much.
    images = await asyncio.gather(*(ctx.workers.load(image_decode.decode_item, ctx, item) for item in images))

    async with _admission(ctx, all_videos):
        made = await asyncio.gather(*(_prepare_video(ctx, item, early) for item in all_videos))
    prepared = made[: len(videos)]
    for video, (_, own_steps) in zip(made[len(videos) :], merged):
        prepared += await asyncio.to_thread(steps.split, video, own_steps)

    if images:  # they are resized where stock does that, since on our own thread they would wait for a video
        prepared += await ctx.workers.run_as_stock(partial(patchify.patchify_images, ctx, images))
    return prepared


def _admission(
    ctx: RequestContext, videos: Sequence[PlannedItem[VideoHandle]]
) -> contextlib.AbstractAsyncContextManager[None]:
    if not videos or "media" not in ctx.switches:
        return contextlib.nullcontext()
    host_bytes = sum(video_decode.peak_bytes(ctx, item.handle, item.plan) for item in videos)
    return ctx.workers.admitted(host_bytes, needs_gpu=any(item.handle.is_on_gpu for item in videos))


async def _prepare_video(
    ctx: RequestContext, item: PlannedItem[VideoHandle], early: EarlyPrefill | None
) -> PreparedItem:
    """Returns the video. `early` may cut it into stretches, and then gets each as soon as it is ready."""
    plans = early.stretches_of(item) if early else [item.plan]
    decoder = video_decode.StretchDecoder(ctx, item, plans)
    pieces = [await _prepare_stretch(ctx, item, decoder)]
    if early is None or len(plans) == 1:
        return pieces[0]
    for _ in plans[1:]:
        early.offer_stretches(item.key, pieces)
        pieces.append(await _prepare_stretch(ctx, item, decoder))
    return await asyncio.to_thread(finish.join_stretches, item.metadata(item.plan.grid), pieces)


async def _prepare_stretch(
    ctx: RequestContext, item: PlannedItem[VideoHandle], decoder: video_decode.StretchDecoder
) -> PreparedItem:
    workers = ctx.workers
    is_admitted = "media" in ctx.switches  # without that patch, work on the GPU runs where stock runs it
    run_on_gpu = workers.run_off_the_loop if is_admitted else workers.run_as_stock
    run_on_cpu = partial(
        workers.run_video,
        is_admitted=is_admitted,
        pixels=video_decode.pixels_to_decode(item.handle, item.plan),
    )
    decode = decoder.decode_next
    is_ready = item.handle.probe.origin == "ready"

    if is_admitted and ctx.placement.resizes_on_cpu("video") and not item.handle.is_on_gpu:
        return await run_on_cpu(lambda: patchify.patchify_video(ctx, decode(), is_ready))
    decoded = await (run_on_gpu(decode) if item.handle.is_on_gpu else run_on_cpu(decode))
    run_resize = workers.run_as_stock if ctx.placement.has_pool_per_call else run_on_gpu
    return await run_resize(partial(patchify.patchify_video, ctx, decoded, is_ready))
