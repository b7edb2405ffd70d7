"""Spares the tower an item that it has encoded before. The HTTP process marks those worth keeping."""

import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.common import cache_limits
from sglang_vl_fastpath.common.graph_mode import is_in_vit_graph_mode
from sglang_vl_fastpath.common.item_marks import keeper_of
from sglang_vl_fastpath.common.memory import memory_limit
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import held, host_rows, ranks, upstream
from sglang_vl_fastpath.scheduler.figures import EMBEDDING_HITS
from sglang_vl_fastpath.scheduler.frame_slices import FIRST_PATCH
from sglang_vl_fastpath.scheduler.host_rows import HostRows
from sglang_vl_fastpath.scheduler.known_rows import Tower
from sglang_vl_fastpath.scheduler.upstream import Item


class _Wanted(NamedTuple):
    """The rows of an item, or of a slice of it."""

    key: Hashable | None  # None if they are not to be kept
    first: int
    length: int
    total: int  # of the whole item


@functools.cache
def store() -> HostRows:
    """Each rank that has a tower gets an equal share of the server's budget."""
    parallel: Any = load(upstream.Context).get_parallel()
    budget = cache_limits.embedding_budget(memory_limit()) // (parallel.tp_size * parallel.dp_size)
    return HostRows(budget, cache_limits.lifetime())


def forget() -> None:
    if store.cache_info().currsize:
        store().clear()


def is_wanted(patch: AppliedPatch, model: Any, items: list[Item]) -> bool:
    if not any(map(keeper_of, items)):
        return False
    if any(item.format.name != "NORMAL" for item in items):  # whose rows need not follow from its tokens
        patch.left()
        return False
    if is_in_vit_graph_mode(model.visual):  # a replay may overwrite the output while it is being copied
        patch.step_aside("ViT graph mode is on")
        return False
    return ranks.may_engage(patch)


def before(tower: Tower, patch: AppliedPatch, model: Any, device: torch.device) -> Tower:
    def rows(items: list[Item]) -> torch.Tensor:
        if not any(map(keeper_of, items)):
            return tower(items)
        wanted = [_wanted(model, item) for item in items]
        found = [one.key and store().find(one.key, one.first, one.first + one.length) for one in wanted]
        hits = ranks.on_all(list(map(bool, found)))  # an item may expire a moment sooner on one rank
        missing = [place for place, is_hit in enumerate(hits) if not is_hit]
        patch.tried() if len(missing) == len(items) else patch.ran()
        pieces: dict[int, list[torch.Tensor]] = {}
        if missing:
            made = tower([items[place] for place in missing])
            shares = made.split([wanted[place].length for place in missing])
            _keep(patch, [wanted[place] for place in missing], shares)
            if len(missing) == len(items):
                return made
            pieces = {place: [share] for place, share in zip(missing, shares)}
        for place in set(range(len(items))) - pieces.keys():
            pieces[place] = host_rows.on_the_device(found[place], device)  # type: ignore[arg-type]
            EMBEDDING_HITS.add(wanted[place].length / wanted[place].total, items[place].modality.name.lower())
        return torch.cat([piece for place in range(len(items)) for piece in pieces[place]])

    return rows


def _wanted(model: Any, item: Item) -> _Wanted:
    total = held.rows_between(item, 0, held.end_of(item))
    data, kind, each = (
        item.model_specific_data,
        item.modality.name.lower(),
        model.visual.spatial_merge_size**2,
    )
    keeper = keeper_of(item)
    if keeper is None and FIRST_PATCH not in data:
        return _Wanted(None, 0, total, total)
    [grid] = data[f"{kind}_grid_thw"].tolist()
    # A draft model has a tower of its own. SGLang 0.5 has only the hash, which leaves the grid out.
    key = keeper and (
        weakref.ref(model),
        keeper,
        kind,
        getattr(item, "cache_key", item.hash),
        total,
        *grid[1:],
    )
    return _Wanted(key, data.get(FIRST_PATCH, 0) // each, math.prod(grid) // each, total)


def _keep(patch: AppliedPatch, wanted: Sequence[_Wanted], made: Sequence[torch.Tensor]) -> None:
    for one, rows in zip(wanted, made):
        if not one.key:
            continue
        if one.total * rows[0].nbytes > store().budget:
            patch.step_aside(f"an embedding is larger than a rank's share of {cache_limits.EMBEDDINGS}")
        elif store().is_busy:
            patch.step_aside("the copies to the host are behind")
        else:
            store().keep(one.key, one.first, rows)
