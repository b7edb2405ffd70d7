"""Finishes a request's items: joins what stock joins, gives each item its identity, and caches
the new ones.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.ops.expand import expand_bytes
from sglang_vl_fastpath.processor.cache.cache import CacheSession
from sglang_vl_fastpath.processor.context import IdentityScheme, RequestContext
from sglang_vl_fastpath.processor.output import identity
from sglang_vl_fastpath.processor.types import ItemMetadata, PlannedItem, PreparedItem

Keys = tuple[str, ...]  # the cache keys of the images or videos in one of SGLang's items
Found = Mapping[str, PreparedItem]  # for each key, the item that has that image or video


@dataclass
class _Pending:
    """One item that is still to be finished."""

    keys: Keys
    should_keep: bool
    is_on_gpu: bool
    item: PreparedItem | None = None  # these two are set by the stage on the GPU
    download: PreparedItem | None = None


async def finish_items(
    ctx: RequestContext,
    session: CacheSession | None,
    groups: Sequence[Keys],
    found: Found,
    planned: Sequence[PlannedItem],
) -> dict[Keys, PreparedItem]:
    """Returns the item for each group of keys, as it is to be sent. `planned` are those that are new."""
    new_keys = {item.key for item in planned}
    unkept_keys = {item.key for item in planned if not item.is_worth_keeping}
    finished: dict[Keys, PreparedItem] = {}
    pending: list[_Pending] = []
    for keys in dict.fromkeys(groups):
        cached = _finished_earlier(session, keys, found) if new_keys.isdisjoint(keys) else None
        if cached:
            finished[keys] = cached
        else:
            should_keep = session is not None and unkept_keys.isdisjoint(keys)
            pending.append(_Pending(keys, should_keep, not all(found[key].feature.is_cpu for key in keys)))

    has_videos = bool(ctx.media.get("video"))
    if on_gpu := [work for work in pending if work.is_on_gpu]:
        run = (
            ctx.workers.run_off_the_loop
            if has_videos and "media" in ctx.switches
            else ctx.workers.run_as_stock
        )
        await run(partial(_finish_on_gpu, ctx, session, on_gpu, found))
    if pending:  # in a thread, since joining, hashing and writing take time in proportion to the pixels
        is_for_a_scheduler = ctx.identity_scheme is not IdentityScheme.NONE
        has_unhashed = any(not (work.should_keep or work.is_on_gpu) for work in pending)
        hashes_early = has_videos and is_for_a_scheduler and has_unhashed and ctx.switches.use("early_hash")
        finished |= await asyncio.to_thread(_finish_on_host, ctx, session, pending, found, hashes_early)

    if session:
        _share(session, [finished[work.keys] for work in pending], found, planned)
    return finished


def _finished_earlier(session: CacheSession | None, keys: Keys, found: Found) -> PreparedItem | None:
    """Returns the cached item that holds just these images or videos and has its identity, or None."""
    first = found[keys[0]]
    if first.keys == keys:
        return first if first.identity is not None else None
    return session.look_up_joined(keys) if session else None


def _finish_on_gpu(
    ctx: RequestContext, session: CacheSession | None, pending: Sequence[_Pending], found: Found
) -> None:
    """Hashes each item on the GPU, where SGLang 0.5 gets another hash, and downloads those worth keeping."""
    for work in pending:
        item = join(work.keys, found)
        work.item = item = replace(item, identity=identity.identify(ctx, item))
        if not (session and work.should_keep):
            continue
        if session.is_worth_a_download(item):
            work.download = replace(item, feature=ctx.placement.download(item.feature))
        else:
            session.note_outcome(item, "not_kept" if session.fits_the_budget(item) else "no_room")


def _finish_on_host(
    ctx: RequestContext,
    session: CacheSession | None,
    pending: Sequence[_Pending],
    found: Found,
    hashes_early: bool,
) -> dict[Keys, PreparedItem]:
    finished = {}
    for work in pending:
        item = work.item or join(work.keys, found)
        if item.identity is None and (hashes_early or work.should_keep or identity.is_required(ctx, item)):
            item = replace(item, identity=identity.identify(ctx, item))
        if session and work.download:  # this request still sends the copy on the GPU
            _keep(ctx, session, work.download)
        elif session and work.should_keep and item.feature.is_cpu:
            item = _keep(ctx, session, item)
        finished[work.keys] = item
    return finished


def _keep(ctx: RequestContext, session: CacheSession, item: PreparedItem) -> PreparedItem:
    try:
        return session.keep(item)
    except OSError as error:
        ctx.switches.count_fallback("media_cache", f"shared memory cannot be written to ({error.strerror})")
        return item


def _share(
    session: CacheSession, items: Sequence[PreparedItem], found: Found, planned: Sequence[PlannedItem]
) -> None:
    """Hands the items to the requests that wait for them, unless a file changed after it was digested."""
    private_keys = set()
    for item in planned:
        if not item.matches_digest:
            private_keys.add(item.key)
            if item.media.digest:
                session.note_outcome(found[item.key], "not_kept")
    for finished in items:
        if private_keys.isdisjoint(finished.keys):
            session.share(finished)


def join(keys: Sequence[str], found: Found) -> PreparedItem:
    """Returns one item that holds these images or videos in order. A single one is not copied."""
    contents = [found[key].metadata_of(key) for key in keys]
    features = [found[key].feature_of(key) for key in keys]
    if len(features) == 1:
        return PreparedItem(features[0], tuple(contents))
    if (
        len({metadata.byte_table for metadata in contents}) > 1
    ):  # torch would join bytes and values in silence
        features = [_as_values(feature, metadata.byte_table) for feature, metadata in zip(features, contents)]
        contents = [replace(metadata, byte_table=None) for metadata in contents]
    return PreparedItem(_concatenate(features), tuple(contents))


def join_stretches(planned: ItemMetadata, pieces: Sequence[PreparedItem]) -> PreparedItem:
    """Returns the video that these consecutive stretches make up, or its start."""
    [first] = pieces[0].contents
    steps = sum(piece.contents[0].grid[0] for piece in pieces)
    cost = sum(piece.contents[0].cost for piece in pieces)
    metadata = replace(planned, grid=(steps, *first.grid[1:]), byte_table=first.byte_table, cost=cost)
    features = [piece.feature for piece in pieces]
    return PreparedItem(_concatenate(features) if len(features) > 1 else features[0], (metadata,))


def _concatenate(features: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns the features in one tensor, on the GPU if any of them is there."""
    device = next((feature.device for feature in features if not feature.is_cpu), "cpu")
    return torch.cat([feature.to(device) for feature in features])


def _as_values(feature: torch.Tensor, byte_table: bytes | None) -> torch.Tensor:
    if byte_table is None:
        return feature
    return expand_bytes([feature], *byte_tables.unpack(byte_table, feature.device))
