"""The path of a request's images and videos, from their URLs to the tower's input.

`prepare` is the whole path, in numbered steps. The HTTP process and an encoder server both take it.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor import preparing
from sglang_vl_fastpath.processor.cache import keys as cache_keys
from sglang_vl_fastpath.processor.cache import lifetime
from sglang_vl_fastpath.processor.cache.cache import CacheSession
from sglang_vl_fastpath.processor.context import IdentityScheme, RequestContext
from sglang_vl_fastpath.processor.early import stretches
from sglang_vl_fastpath.processor.early.prefill import EarlyPrefill
from sglang_vl_fastpath.processor.image import decode as image_decode
from sglang_vl_fastpath.processor.image import pages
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
from sglang_vl_fastpath.processor.video import frames, probe, sampling, steps
from sglang_vl_fastpath.processor.video.steps import SteppedList


class PreparedMedia(NamedTuple):
    """The pipeline's result. An index counts the request's images first, and then its videos."""

    requests: list[MediaRequest]  # with one for each page of a TIFF
    metadata: list[ItemMetadata]  # one for each of `requests`
    # By the indices of the images or videos that they hold. A list of frames has one for each time step.
    items: dict[tuple[int, ...], list[PreparedItem]]
    saved_seconds: Mapping[Kind, float]  # what the cache's hits had cost to prepare


async def prepare(
    ctx: RequestContext,
    requests: Sequence[MediaRequest],
    load: Callable[[MediaRequest], LoadedMedia],
    *,
    splits_pages: bool,
    early: EarlyPrefill | None = None,
) -> PreparedMedia:
    """Returns the prepared items. Without `splits_pages`, a TIFF with several pages is refused."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ctx.cancel)  # a thread that is still at work when this ends serves nobody

        # 1. Read each item's bytes, in SGLang's loader threads.
        loaded = await asyncio.gather(*(ctx.workers.load(load, request) for request in requests))
        if splits_pages:
            loaded = await pages.split(ctx, loaded)
        requests = [media.request for media in loaded]

        # 2. Name SGLang's items. Each time step of a list of frames is one, so a list is planned first.
        keys = cache_keys.of_requests(ctx, loaded)
        lists = await _plan_lists(ctx, dict(zip(keys, loaded)))
        parts = [lists[key].keys if key in lists else (key,) for key in keys]
        part_keys = [key for own_keys in parts for key in own_keys]
        list_steps = {step.key: step for stepped in lists.values() for step in stepped.steps}
        others = {key: media for key, media in zip(keys, loaded) if key not in lists}

        # 3. Look the items up in the media cache, or wait for a request that is preparing the same ones.
        session = _open_session(ctx, [*loaded, *(step.media for step in list_steps.values())], cleanup)
        found = await session.look_up(part_keys) if session else {}

        # 4. Probe each missing item's header, and plan its size and its frames.
        planned = await asyncio.gather(
            *(_probe_and_plan(ctx, key, media) for key, media in others.items() if key not in found)
        )
        planned += [step for key, step in list_steps.items() if key not in found]

        # 5. Refuse what is too large, from the plans alone. For an early prefill, cut the work into waves.
        _check_sizes(ctx, part_keys, found, planned)
        waves = [planned]
        if early and planned:
            known = _metadata_by_key(found) | {item.key: item.metadata(item.plan.grid) for item in planned}
            planned_parts = [[known[key] for key in own_keys] for own_keys in parts]
            waves = await early.begin(requests, _whole(keys, lists, known), planned_parts, planned)
        planned = [replace(item, handle=None) for item in planned]  # each handle is freed with its wave

        finished: dict[finish.Keys, PreparedItem] = {}
        while waves:
            # 6. Decode, resize and cut into patches. Videos first wait until there is memory for them.
            if early:
                early.offer_items(found)
            for item in await preparing.prepare_items(ctx, waves.pop(0), list(lists.values()), early):
                found[item.keys[0]] = item

            # 7. Form SGLang's items, give each its identity, and keep the new ones in the cache.
            ready = [group for group in _groups(ctx, part_keys, found) if group not in finished]
            ready_plans = [item for item in planned if item.key in found]
            finished |= await finish.finish_items(ctx, session, ready, found, ready_plans)
            found |= {key: item for group, item in finished.items() for key in group}

        # 8. Count the fixes that acted, the hits and the misses.
        known = _metadata_by_key(found)
        metadata = _whole(keys, lists, known)
        _count_fixes(ctx, requests, metadata)
        saved_seconds = _count_hits(session, [known[key] for key in part_keys], planned)
        return PreparedMedia(requests, metadata, _items(ctx, metadata, parts, finished), saved_seconds)


async def _plan_lists(ctx: RequestContext, loaded: Mapping[str, LoadedMedia]) -> dict[str, SteppedList]:
    """Returns the lists of frames that are split into time steps, by their keys."""

    async def plan(key: str) -> SteppedList:
        return await ctx.workers.load(steps.plan_steps, ctx, await _probe_and_plan(ctx, key, loaded[key]))

    keys = [key for key, media in loaded.items() if steps.is_wanted(ctx, media)]
    return dict(zip(keys, await asyncio.gather(*map(plan, keys))))


def _metadata_by_key(found: Mapping[str, PreparedItem]) -> dict[str, ItemMetadata]:
    return {key: item.metadata_of(key) for key, item in found.items()}


def _whole(
    keys: Sequence[str], lists: Mapping[str, SteppedList], known: Mapping[str, ItemMetadata]
) -> list[ItemMetadata]:
    """Returns the metadata of each image and each whole video."""
    return [lists[key].metadata(known) if key in lists else known[key] for key in keys]


def _groups(ctx: RequestContext, keys: Sequence[str], found: Mapping[str, PreparedItem]) -> list[finish.Keys]:
    """Returns the keys in each of SGLang's items that has been prepared so far."""
    ready = [found[key].metadata_of(key) for key in keys if key in found]
    return [tuple(ready[index].key for index in group) for group in identity.groups(ctx, ready)]


def _items(
    ctx: RequestContext,
    metadata: Sequence[ItemMetadata],
    parts: Sequence[finish.Keys],
    finished: Mapping[finish.Keys, PreparedItem],
) -> dict[tuple[int, ...], list[PreparedItem]]:
    items: dict[tuple[int, ...], list[PreparedItem]] = {}
    for group in identity.groups(ctx, metadata):
        if len(group) == 1:
            items[group] = [finished[key,] for key in parts[group[0]]]
        else:
            items[group] = [finished[tuple(metadata[index].key for index in group)]]
    return items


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
    matches_digest = bool(media.digest) and handle.matches_digest
    source_key = None
    may_start_early = "early_prefill" in ctx.switches and ctx.identity_scheme is IdentityScheme.PER_ITEM
    is_long = plan.num_tokens >= stretches.FEWEST_NEW_TOKENS
    if may_start_early and is_long and matches_digest and video_decode.can_be_cut(ctx, handle, plan):
        source_key = key_of(media.digest, cache_keys.of_frames(ctx, plan), plan.frame_indices)
    return PlannedItem(media, key, plan, handle, matches_digest, cost, source_key)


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

    # SGLang checks the context only after the decode, and options can ask for any amount of memory.
    asked_for = [item.plan for item in planned if _may_grow_without_bound(item)]
    tokens = sum(plan.num_tokens for plan in asked_for)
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
