"""The path of a request's images and videos, from their URLs to the tower's input.

`prepare` is the whole path, in numbered steps. The HTTP process and an encoder server both take it.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor import patchify
from sglang_vl_fastpath.processor.cache import lifetime
from sglang_vl_fastpath.processor.cache.cache import CacheSession
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.image import decode as image_decode
from sglang_vl_fastpath.processor.image import pages
from sglang_vl_fastpath.processor.inputs import loading
from sglang_vl_fastpath.processor.inputs.digests import key_of
from sglang_vl_fastpath.processor.inputs.warm_up import is_warm_up
from sglang_vl_fastpath.processor.output import finish, identity
from sglang_vl_fastpath.processor.types import (
    ItemMetadata,
    LoadedMedia,
    MediaRequest,
    PlannedItem,
    PreparedItem,
)
from sglang_vl_fastpath.processor.validation import grids
from sglang_vl_fastpath.processor.video import decode as video_decode
from sglang_vl_fastpath.processor.video import frames, probe, sampling


class PreparedMedia(NamedTuple):
    """The pipeline's result. An index counts the request's images first, and then its videos."""

    requests: list[MediaRequest]  # with one for each page of a TIFF
    metadata: list[ItemMetadata]  # one for each of `requests`
    items: dict[tuple[int, ...], PreparedItem]  # by the indices of the images or videos that each holds
    saved_seconds: Mapping[Kind, float]  # what the cache's hits had cost to prepare


async def prepare(
    ctx: RequestContext,
    requests: Sequence[MediaRequest],
    load: Callable[[MediaRequest], LoadedMedia],
    *,
    splits_pages: bool,
) -> PreparedMedia:
    """Returns the prepared items. Without `splits_pages`, a TIFF with several pages is refused."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ctx.cancel)  # a thread that is still at work when this ends serves nobody

        # 1. Read each item's bytes, in SGLang's loader threads.
        loaded = await asyncio.gather(*(ctx.workers.load(load, request) for request in requests))
        if splits_pages:
            loaded = await pages.split(ctx, loaded)

        # 2. Look the items up in the media cache, or wait for a request that is preparing the same ones.
        keys = _cache_keys(ctx, loaded)
        session = _open_session(ctx, loaded, cleanup)
        found = await session.look_up(keys) if session else {}
        missing = {key: media for key, media in zip(keys, loaded) if key not in found}

        # 3. Probe each missing item's header, and plan its size and its frames.
        planned = await asyncio.gather(*(_probe_and_plan(ctx, key, media) for key, media in missing.items()))

        # 4. Refuse what is too large, from the plans alone.
        _check_sizes(ctx, keys, found, planned)

        # 5. Decode, resize and cut into patches. Videos first wait until there is memory for them.
        for item in await _decode(ctx, planned):
            found[item.keys[0]] = item
        planned = [replace(item, handle=None) for item in planned]  # frees the decoders and full-size images

        # 6. Form SGLang's items, give each its identity, and keep the new ones in the cache.
        metadata = [found[key].metadata_of(key) for key in keys]
        groups = {group: tuple(keys[index] for index in group) for group in identity.groups(ctx, metadata)}
        finished = await finish.finish_items(ctx, session, list(groups.values()), found, planned)
        items = {group: finished[group_keys] for group, group_keys in groups.items()}

        # 7. Count the fixes that acted, the hits and the misses.
        requests = [media.request for media in loaded]
        _count_fixes(ctx, requests, metadata)
        return PreparedMedia(requests, metadata, items, _count_hits(session, metadata, planned))


def _cache_keys(ctx: RequestContext, loaded: Sequence[LoadedMedia]) -> list[str]:
    """Returns a key for each item, from its bytes, all that shapes its result, and its tenant."""
    scopes = {}
    for kind in {media.request.kind for media in loaded}:
        config = ctx.configs[kind]
        scopes[kind] = key_of(
            kind,
            ctx.tenant,
            sorted(ctx.switches.fixes),
            "byte_pixels" in ctx.switches,
            config.processor_config.fingerprint,
            config.settings,
            ctx.placement.resize_devices[kind],
            ctx.identity_scheme.name,  # an item is kept with its identity
        )
    keys = []
    for media in loaded:
        request = media.request
        stocks_options = loading.stocks_options_of(request)
        keys.append(
            key_of(media.digest, scopes[request.kind], vars(request.options), stocks_options, request.page)
        )
    return keys


def _open_session(
    ctx: RequestContext, loaded: Sequence[LoadedMedia], cleanup: contextlib.ExitStack
) -> CacheSession | None:
    """Returns None if there is no cache, or if no item can be cached."""
    if ctx.cache is None:
        return None
    if not any(media.digest for media in loaded):
        ctx.switches.count_fallback("media_cache", "the media is decoded already, or its owner is not known")
        return None
    session = CacheSession(ctx.cache)
    ctx.switches.patches["media_cache"].count_attempt()
    cleanup.callback(lifetime.report, ctx.cache)
    cleanup.callback(session.close)
    return session


async def _probe_and_plan(ctx: RequestContext, key: str, media: LoadedMedia) -> PlannedItem:
    request = media.request
    if request.kind == "image":
        return await ctx.workers.load(image_decode.probe_and_plan, ctx, key, media)

    if frames.is_frame_list(request):
        handle, cost = await ctx.workers.load(frames.open_list, ctx, request), 0.0
    else:
        handle, cost = await ctx.workers.load(probe.open_file, ctx, media)
    plan = sampling.plan_video(ctx, request, handle.probe)
    plan = video_decode.check_decoded_bytes(ctx, handle, plan)
    await frames.fetch_sampled(ctx, handle, plan)
    return PlannedItem(media, key, plan, handle, bool(media.digest) and handle.matches_digest, cost)


def _check_sizes(
    ctx: RequestContext,
    keys: Sequence[str],
    found: Mapping[str, PreparedItem],
    planned: Sequence[PlannedItem],
) -> None:
    if ctx.switches.use("grid_limit"):
        # An item counts each time that the request names it, although it is prepared once.
        patches = {item.key: item.plan.num_patches for item in planned}
        patches |= {key: item.metadata_of(key).num_patches for key, item in found.items()}
        grids.check_total(sum(patches[key] for key in keys))

    # SGLang checks the context only after the decode, and options can ask for any amount of memory before
    # that.
    asked_for = [item.plan for item in planned if _may_grow_without_bound(item)]
    tokens = sum(plan.num_patches // plan.processor_config["merge_size"] ** 2 for plan in asked_for)
    if tokens > ctx.state.context_length:
        raise ValueError(
            f"The media would be sampled or enlarged to {tokens} tokens, as by min_pixels, resized_height or "
            f"nframes. The context holds {ctx.state.context_length}."
        )


def _may_grow_without_bound(item: PlannedItem) -> bool:
    plan = item.plan
    if plan.kind == "video":
        return item.media.request.options.is_set
    return plan.pre_resize is not None and math.prod(plan.pre_resize.size_hw) > math.prod(plan.source_hw)


async def _decode(ctx: RequestContext, planned: Sequence[PlannedItem]) -> list[PreparedItem]:
    images = [item for item in planned if item.plan.kind == "image"]
    videos = [item for item in planned if item.plan.kind == "video"]
    # The images are decoded first, so that a damaged one is refused before the videos have cost much.
    images = await asyncio.gather(*(ctx.workers.load(image_decode.decode_item, ctx, item) for item in images))

    admission: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
    if videos and "media" in ctx.switches:
        host_bytes = sum(video_decode.peak_bytes(ctx, item.handle, item.plan) for item in videos)
        admission = ctx.workers.admitted(host_bytes, needs_gpu=any(item.handle.is_on_gpu for item in videos))
    async with admission:
        prepared = await asyncio.gather(*(_decode_video(ctx, item) for item in videos))

    if images:  # they are resized where stock does that, since on our own thread they would wait for a video
        prepared += await ctx.workers.run_as_stock(partial(patchify.patchify_images, ctx, images))
    return prepared


async def _decode_video(ctx: RequestContext, item: PlannedItem[probe.VideoHandle]) -> PreparedItem:
    """Runs the video's two stages, each on the thread that suits its device."""
    workers = ctx.workers
    is_admitted = "media" in ctx.switches  # without that patch, work on the GPU runs where stock runs it
    run_on_gpu = workers.run_off_the_loop if is_admitted else workers.run_as_stock
    run_on_cpu = partial(
        workers.run_video,
        is_admitted=is_admitted,
        pixels=video_decode.pixels_to_decode(item.handle, item.plan),
    )
    decode = partial(video_decode.decode_item, ctx, item)
    is_ready = item.handle.probe.origin == "ready"

    if is_admitted and ctx.placement.resizes_on_cpu("video") and not item.handle.is_on_gpu:
        return await run_on_cpu(lambda: patchify.patchify_video(ctx, decode(), is_ready))
    decoded = await (run_on_gpu(decode) if item.handle.is_on_gpu else run_on_cpu(decode))
    run_resize = workers.run_as_stock if ctx.placement.has_pool_per_call else run_on_gpu
    return await run_resize(partial(patchify.patchify_video, ctx, decoded, is_ready))


def _count_fixes(
    ctx: RequestContext, requests: Sequence[MediaRequest], metadata: Sequence[ItemMetadata]
) -> None:
    """Counts a fix for each item that it has shaped, whether the item is new or from the cache."""
    for request, item in zip(requests, metadata):
        fixes = request.fixes | item.fixes
        if fixes and not is_warm_up(request.url):
            ctx.switches.count_fast(*fixes)


def _count_hits(
    session: CacheSession | None, metadata: Sequence[ItemMetadata], planned: Sequence[PlannedItem]
) -> dict[Kind, float]:
    """Counts the cache's hits and misses, and returns the seconds that the hits have saved."""
    new_keys = {item.key for item in planned}
    saved_seconds: dict[Kind, float] = defaultdict(float)
    for item in metadata:
        if item.key not in new_keys:
            saved_seconds[item.kind] += item.cost
    if session:
        misses = {item.key for item in planned if item.media.digest and not item.is_tiny}
        never_cached = new_keys - misses
        cacheable = sum(item.key not in never_cached for item in metadata)
        session.count(hits=cacheable - len(misses), misses=misses)
    return saved_seconds
