"""Encodes just the frames that a prefill chunk needs. Attention never leaves a time step, so none is missed.

Like `encode_once`, it reads only what all ranks share: offsets, grids, chunk bounds and the embedding cache.
"""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.common.families import TOWERS, TowerFamily, inherits_unchanged
from sglang_vl_fastpath.common.graph_mode import is_in_vit_graph_mode
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import features, held, upstream
from sglang_vl_fastpath.scheduler.figures import PASSES_SAVED
from sglang_vl_fastpath.scheduler.held import Pieces, rows_between
from sglang_vl_fastpath.scheduler.upstream import Encode, Item

BUDGET = 8192  # the most tokens in a call of the tower, but for two steps. It is an H100's default chunk

_GRID = "video_grid_thw"
_FILLING = "filling"  # rows on their way into the embedding cache, which a draft model shares as in stock
_PINNED = "_sglang_dp_encoder_rank"  # only that rank still has the item's feature


class Request(NamedTuple):
    """One request's items of one modality, and the range of its tokens that the batch takes."""

    items: list[Item]
    start: int
    stop: int


class _Steps(NamedTuple):
    """Consecutive time steps of one video."""

    item: Item
    first_patch: int  # in the item's feature
    grid: tuple[int, int, int]
    rows_each: int

    @property
    def rows(self) -> int:
        return self.grid[0] * self.rows_each

    def part(self, start: int, stop: int) -> "_Steps":
        _, height, width = self.grid
        return self._replace(
            first_patch=self.first_patch + start * height * width, grid=(stop - start, height, width)
        )

    def as_item(self, device: torch.device) -> Item:
        feature, twin = features.own(self.item, device), copy.copy(self.item)
        twin.feature = feature[self.first_patch : self.first_patch + math.prod(self.grid)]
        twin.model_specific_data = self.item.model_specific_data | {
            _GRID: torch.tensor([self.grid], device="cpu")
        }
        return twin


def _why_not(patch: AppliedPatch, family: TowerFamily) -> str | None:
    if (steps := patch.sibling(f"{family.name}_steps")) is None:
        return f"the code of {family.tower_class} is not one that it knows"
    return next((why for trait, why in steps.record.idle_with.items() if steps.traits[trait]), None)


def chosen(patch: AppliedPatch | None, encode: Encode, requests: Sequence[Request]) -> dict[int, Request]:
    """The requests to slice, by their place in the batch. A batch of whole, short clips is left to stock."""
    if patch is None or getattr(encode, "__name__", "") != "get_video_feature":
        return {}
    parts = [
        (rows_between(item, one.start, one.stop), rows_between(item, 0, held.end_of(item)))
        for one in requests
        if any(rows_between(item, one.start, one.stop) for item in one.items)
        for item in one.items
        if item.offsets
    ]
    if all(here == whole for here, whole in parts) and sum(here for here, _ in parts) <= BUDGET:
        return {}
    tower = encode.__self__.visual  # type: ignore[attr-defined]
    if is_in_vit_graph_mode(tower):  # SGLang 0.5 then writes every call's output to one buffer
        patch.step_aside("ViT graph mode is on")
        return {}
    family = next((f for f in TOWERS.values() if _is_its_tower(f, encode, tower)), None)
    if reason := _why_not(patch, family) if family else f"{type(tower).__name__} is not covered":
        patch.step_aside(reason)
        return {}
    return {
        place: one
        for place, one in enumerate(requests)
        if one.items and held.are_plain(one.items) and all(_is_regular(item, tower) for item in one.items)
    }


def rows(
    model: Any,
    requests: dict[int, Request],
    encode: Callable[[list[Item]], torch.Tensor],
    device: torch.device,
) -> dict[int, Pieces]:
    """Each request's rows in this batch. `encode` is one call of the tower."""
    needs = {place: list(_needs(model, one)) for place, one in requests.items()}
    # The samples of one prompt need the same steps, and share them.
    wanted: dict[Hashable, list[_Steps]] = {need.what: need.missing for need in chain(*needs.values())}
    made: dict[Hashable, Pieces] = {what: [] for what in wanted}
    budget = min(sum(one.stop - one.start for one in requests.values()), BUDGET)
    for call in _calls(wanted, budget):
        output, counts = (
            encode([steps.as_item(device) for _, steps in call]),
            [steps.rows for _, steps in call],
        )
        for (what, _), share in zip(call, output.split(counts)):
            made[what].append(share)
    return {
        place: [piece for need in some for piece in need.take(made[need.what])]
        for place, some in needs.items()
    }


def drop_strays(model: object, items: Sequence[Item]) -> None:
    for key in (_FILLING, _tail_key(model)):
        held.drop_strays(key, items)


def _tail_key(model: object) -> Hashable:
    return "tail", id(model)  # a draft model has a tower of its own


class _Need:
    """Rows `first` to `stop` of the videos that SGLang's embedding cache knows under one key."""

    def __init__(self, model: Any, items: list[Item], key: Hashable, first: int, stop: int) -> None:
        self._items, self._key, self._tail, self._first, self._stop = (
            items,
            key,
            _tail_key(model),
            first,
            stop,
        )
        videos = [video for item in items for video in _videos(item, model.visual)]
        self._total = sum(video.rows for video in videos)
        self._known, self._origin = self._look_up()  # the rows that are at hand, and the first of them
        begin = self._origin + sum(map(len, self._known))
        self.missing, first_missing = _steps_between(videos, begin, stop)
        if not self._known:
            self._origin = first_missing
        self.what = (key, self._total, first_missing, sum(steps.rows for steps in self.missing))

    def _look_up(self) -> tuple[Pieces, int]:
        cached = load(upstream.Schedule).embedding_cache.get_single(self._key)
        if cached is not None and cached.embedding.shape[:-1] == (self._total,):
            return [cached.embedding], 0
        for key in (_FILLING, self._tail):
            kept = held.get(self._items[0], key)
            # A session's branches share their first video, and the prefix cache may move a request on.
            if kept and kept.of == self._key and kept.first <= self._first <= kept.first + len(kept):
                return kept.pieces, kept.first
        return [], self._first

    def take(self, made: Pieces) -> Pieces:
        """The rows that were asked for. It holds the rest of the last step, or all that will be cached."""
        schedule, owner, pieces = load(upstream.Schedule), self._items[0], [*self._known, *made]
        now, later = held.cut(held.cut(pieces, self._first - self._origin)[1], self._stop - self._first)
        fits = self._total * pieces[0][0].nbytes <= schedule.embedding_cache.max_size
        if self._first and not fits:
            PASSES_SAVED.add(len(self._items))
        held.drop(owner, _FILLING)
        held.drop(owner, self._tail)
        if not fits or self._origin:
            if later:  # in memory of their own, since a view would keep the whole call's output
                held.put(owner, self._tail, [torch.cat(later)] if made else later, self._stop, self._key)
        elif sum(map(len, pieces)) < self._total:
            held.put(owner, _FILLING, pieces, 0, self._key)
        elif made:
            whole = schedule.EmbeddingResult(embedding=torch.cat(pieces) if len(pieces) > 1 else pieces[0])
            schedule.embedding_cache.set(self._key, whole)
        return now


def _needs(model: Any, request: Request) -> Iterator[_Need]:
    """If an item has several spans, stock's cache has one entry for all of the request's videos."""
    keys = [getattr(item, "cache_key", item.hash) for item in request.items]  # SGLang 0.5 has only the hash
    entries: list[tuple[list[Item], Hashable]] = [([item], key) for item, key in zip(request.items, keys)]
    if any(len(item.offsets) > 1 for item in request.items):
        entries = [(request.items, load(upstream.Schedule).embedding_cache.combine_hashes(keys))]
    for items, key in entries:
        first, stop = (sum(rows_between(item, 0, end) for item in items) for end in request[1:])
        if first < stop:
            yield _Need(model, items, key, first, stop)


def _videos(item: Item, tower: upstream.Tower) -> Iterator[_Steps]:
    first_patch = 0
    for steps, height, width in item.model_specific_data[_GRID].tolist():
        yield _Steps(item, first_patch, (steps, height, width), height * width // tower.spatial_merge_size**2)
        first_patch += steps * height * width


def _steps_between(videos: Sequence[_Steps], first: int, stop: int) -> tuple[list[_Steps], int]:
    """The whole steps that cover rows `first` to `stop`, and the row at which those begin."""
    found, begin, at = [], first, 0
    for video in videos:
        low, high = max(first - at, 0), min(stop - at, video.rows)
        if low < high:
            found.append(video.part(low // video.rows_each, -(-high // video.rows_each)))
            begin -= low % video.rows_each
        at += video.rows
    return found, begin


def _calls(wanted: Mapping[Hashable, list[_Steps]], budget: int) -> Iterator[list[tuple[Hashable, _Steps]]]:
    call: list[tuple[Hashable, _Steps]] = []
    size = 0
    for what, steps in ((what, steps) for what, some in wanted.items() for steps in some):
        while steps.rows:
            # A chunk as large as the budget may begin and end inside a step, and is still one call.
            if (room := (budget - size) // steps.rows_each + 2) <= 0:
                yield call
                call, size = [], 0
                continue
            count = min(room, steps.grid[0])
            call.append((what, steps.part(0, count)))
            size += count * steps.rows_each
            steps = steps.part(count, steps.grid[0])
    if call:
        yield call


def _is_its_tower(family: TowerFamily, encode: Encode, tower: object) -> bool:
    definer = next(base for base in type(tower).__mro__ if "forward" in vars(base))
    return definer.__name__ == family.tower_class and inherits_unchanged(
        encode, family, ["get_video_feature"]
    )


def _is_regular(item: Item, tower: upstream.Tower) -> bool:
    """Whether the grid accounts for every token and every patch. A client's own input may be anything."""
    grid, merge = item.model_specific_data.get(_GRID), tower.spatial_merge_size
    if _PINNED in item.model_specific_data or not isinstance(grid, torch.Tensor) or grid.shape[1:] != (3,):
        return False
    sizes = grid.tolist()
    patches = sum(map(math.prod, sizes))
    is_tensor = isinstance(item.feature, torch.Tensor)
    return (
        not grid.is_floating_point()
        and all(min(size) > 0 and size[1] % merge == size[2] % merge == 0 for size in sizes)
        and patches == rows_between(item, 0, held.end_of(item)) * merge**2
        and (item.feature.shape[:-1] == (patches,) if is_tensor else item.has_cuda_ipc_proxy())
    )
