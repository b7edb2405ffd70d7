"""Spares the tower an item that it has encoded before. The HTTP process marks the items worth keeping."""

import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.common import cache_limits
from sglang_vl_fastpath.common.graph_mode import is_in_vit_graph_mode
from sglang_vl_fastpath.common.item_marks import keeper_of, steps_in_its_list, whole_rows
from sglang_vl_fastpath.common.memory import memory_limit
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.embedding import host_rows, ranks
from sglang_vl_fastpath.scheduler.embedding.frame_slices import FIRST_PATCH
from sglang_vl_fastpath.scheduler.embedding.host_rows import HostRows
from sglang_vl_fastpath.scheduler.embedding.known_rows import RunTower
from sglang_vl_fastpath.scheduler.metrics import EMBEDDING_HITS
from sglang_vl_fastpath.scheduler.upstream import Item


class _RowRange(NamedTuple):
    """The rows of an item, or of a slice of a video."""

    key: Hashable | None  # None if the rows are not to be kept
    first: int
    length: int
    total: int  # the number of rows of the whole item


@functools.cache
def store() -> HostRows:
    """Returns this rank's store. Each rank that has a tower gets an equal share of the server's budget."""
    parallel: Any = load(upstream.Context).get_parallel()
    budget = cache_limits.embedding_budget(memory_limit()) // (parallel.tp_size * parallel.dp_size)
    return HostRows(budget, cache_limits.lifetime())


def clear() -> None:
    if store.cache_info().currsize:
        store().clear()


def is_wanted(patch: AppliedPatch, model: Any, items: list[Item]) -> bool:
    """Returns whether the cache takes part in a batch with these items."""
    if not any(map(keeper_of, items)):
        return False
    if any(item.format.name != "NORMAL" for item in items):  # such an item's rows need not match its tokens
        patch.count_fallback()
        return False
    if is_in_vit_graph_mode(model.visual):  # a replay may overwrite the output while it is being copied
        patch.count_fallback("ViT graph mode is on")
        return False
    return ranks.may_engage(patch, fatal=False)


def look_up_or_encode(
    run_tower: RunTower, patch: AppliedPatch, model: Any, device: torch.device, items: list[Item]
) -> torch.Tensor:
    """Returns the items' rows. The tower encodes only those that the store lacks, which are then kept."""
    if not any(map(keeper_of, items)):
        return run_tower(items)
    ranges = [_row_range(model, item) for item in items]
    found = [_look_up(rows) for rows in ranges]
    hits = ranks.true_on_all(list(map(bool, found)))  # an item may expire a moment sooner on one rank
    missing = [index for index, is_hit in enumerate(hits) if not is_hit]
    if any(hits):
        patch.count_fast()
    else:
        patch.count_attempt()

    pieces: dict[int, list[torch.Tensor]] = {}
    if missing:
        made = run_tower([items[index] for index in missing])
        shares = made.split([ranges[index].length for index in missing])
        _keep(patch, [ranges[index] for index in missing], shares)
        if not any(hits):
            return made
        pieces = {index: [share] for index, share in zip(missing, shares)}
    for index, is_hit in enumerate(hits):
        if is_hit:
            pieces[index] = host_rows.upload(found[index], device)
            share = ranges[index].length / ranges[index].total / steps_in_its_list(items[index])
            EMBEDDING_HITS.add(share, items[index].modality.name.lower())
    return torch.cat([piece for index in range(len(items)) for piece in pieces[index]])


def _look_up(rows: _RowRange) -> list[host_rows.Run]:
    """Returns the kept runs that cover the range, or nothing if any row is missing."""
    if rows.key is None:
        return []
    return store().find(rows.key, rows.first, rows.first + rows.length) or []


def _row_range(model: Any, item: Item) -> _RowRange:
    total = whole_rows(item)
    data = item.model_specific_data
    keeper = keeper_of(item)
    if keeper is None and FIRST_PATCH not in data:
        return _RowRange(None, 0, total, total)
    kind = item.modality.name.lower()
    [grid] = data[f"{kind}_grid_thw"].tolist()
    key = None
    if keeper:
        # A draft model has a tower of its own. SGLang 0.5 has only the hash, which leaves the grid out.
        identity = getattr(item, "cache_key", item.hash)
        key = (weakref.ref(model), keeper, kind, identity, total, *grid[1:])
    patches_a_row = model.visual.spatial_merge_size**2
    return _RowRange(key, data.get(FIRST_PATCH, 0) // patches_a_row, math.prod(grid) // patches_a_row, total)


def _keep(patch: AppliedPatch, ranges: Sequence[_RowRange], outputs: Sequence[torch.Tensor]) -> None:
    for rows, output in zip(ranges, outputs):
        if rows.key is None:
            continue
        if rows.total * output[0].nbytes > store().budget:
            patch.count_fallback(f"an embedding is larger than a rank's share of {cache_limits.EMBEDDINGS}")
        elif store().is_busy:
            patch.count_fallback("the copies to the host are behind")
        else:
            store().keep(rows.key, rows.first, output)
