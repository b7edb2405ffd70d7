"""Encodes just the frames that a prefill chunk needs. Attention never leaves a time step, so none is missed.

Like `encode_once`, it reads only what all ranks share: offsets, grids, chunk bounds and the embedding cache.
"""

import copy
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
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
from sglang_vl_fastpath.scheduler.known_rows import Tower
from sglang_vl_fastpath.scheduler.upstream import Encode, Item

BUDGET = 8192  # the most tokens in a call of the tower, but for two steps. It is an H100's default chunk

FIRST_PATCH = "fastpath_first_patch"  # in a slice's data: where it starts in its video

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
            _GRID: torch.tensor([self.grid], device="cpu"),
            FIRST_PATCH: self.first_patch,
        }
        return twin


def _why_not(patch: AppliedPatch, family: TowerFamily) -> str | None:
    steps = patch.sibling(f"{family.name}_steps")
    if steps is None:
        return f"the code of {family.tower_class} is not one that it knows"
    return next((why for trait, why in steps.record.idle_with.items() if steps.traits[trait]), None)


def chosen(patch: AppliedPatch | None, encode: Encode, requests: Sequence[Request]) -> dict[int, Request]:
    """The requests to slice, by their place in the batch. Stock gets a batch of whole, short clips."""
    if patch is None or getattr(encode, "__name__", "") != "get_video_feature":
        return {}
    parts = [
        (rows_between(item, one.start, one.stop), rows_between(item, 0, held.end_of(item)))
        for one in requests
        if any(rows_between(item, one.start, one.stop) for item in one.items)
        for item in one.items
        if item.offsets
    ]
    # Stock would keep these videos under one key, and so find none of them in another company.
    are_joined = any(
        len(one.items) > 1 and any(len(item.offsets) > 1 for item in one.items) for one in requests
    )
    if (
        all(here == whole for here, whole in parts)
        and sum(here for here, _ in parts) <= BUDGET
        and not are_joined
    ):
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
    encode: Tower,
    device: torch.device,
) -> dict[int, Pieces]:
    """Each request's rows in this batch. `encode` is one call of the tower."""
    needs = {place: list(_needs(model, one)) for place, one in requests.items()}
    budget = min(sum(one.stop - one.start for one in requests.values()), BUDGET)
    firsts = list({need.key: need for need in reversed([*chain(*needs.values())])}.values())[::-1]
    made: dict[Hashable, Pieces] = {}
    taken: dict[_Need, Pieces] = {}
    # A video's first request may put it into the embedding cache, where its other requests then find it.
    for wave in (firsts, [need for need in chain(*needs.values()) if need not in firsts]):
        for need in wave:
            need.look_in_the_cache()
        # The samples of one prompt need the same steps, and share them.
        made |= _encoded(
            {need.what: need.missing for need in wave if need.what not in made}, budget, encode, device
        )
        taken |= {need: need.take(made[need.what]) for need in wave}
    return {place: [piece for need in some for piece in taken[need]] for place, some in needs.items()}


def _encoded(
    wanted: Mapping[Hashable, list[_Steps]], budget: int, encode: Tower, device: torch.device
) -> dict[Hashable, Pieces]:
    made: dict[Hashable, Pieces] = {what: [] for what in wanted}
    for call in _calls(wanted, budget):
        output = encode([steps.as_item(device) for _, steps in call])
        for (what, _), share in zip(call, output.split([steps.rows for _, steps in call])):
            made[what].append(share)
    return made


def drop_strays(model: object, items: Sequence[Item]) -> None:
    for key in (_FILLING, _tail_key(model)):
        held.drop_strays(key, items)


def _tail_key(model: object) -> Hashable:
    return "tail", id(model)  # a draft model has a tower of its own


class _Need:
    """Rows `first` to `stop` of one item."""

    def __init__(self, model: Any, item: Item, first: int, stop: int) -> None:
        self._item, self._tail, self._first, self._stop = item, _tail_key(model), first, stop
        self.key = _stocks_key(item)
        self._videos = list(_videos(item, model.visual))
        self._total = sum(video.rows for video in self._videos)
        self._start_with(*self._held())

    def _held(self) -> tuple[Pieces, int]:
        for key in (_FILLING, self._tail):
            kept = held.get(self._item, key)
            if kept and kept.first <= self._first <= kept.first + len(
                kept
            ):  # the prefix cache may move it on
                return kept.pieces, kept.first
        return [], self._first

    def look_in_the_cache(self) -> None:
        cached = load(upstream.Schedule).embedding_cache.get_single(self.key)
        if cached is not None and cached.embedding.shape[:-1] == (self._total,):
            self._start_with([cached.embedding], 0)

    def _start_with(self, known: Pieces, origin: int) -> None:
        """The rows that are at hand, and the number of the first of them."""
        self.missing, first_missing = _steps_between(self._videos, origin + sum(map(len, known)), self._stop)
        self._known, self._origin = known, origin if known else first_missing
        self.what = (self.key, self._total, first_missing, sum(steps.rows for steps in self.missing))

    def take(self, made: Pieces) -> Pieces:
        """The rows that were asked for. It holds the rest of the last step, or all that will be cached."""
        schedule, item, pieces = load(upstream.Schedule), self._item, [*self._known, *made]
        now, later = held.cut(held.cut(pieces, self._first - self._origin)[1], self._stop - self._first)
        fits = self._total * pieces[0][0].nbytes <= schedule.embedding_cache.max_size
        if self._first and not fits:
            PASSES_SAVED.add()
        held.drop(item, _FILLING)
        held.drop(item, self._tail)
        if not fits or self._origin:
            if later:  # in memory of their own, since a view would keep the whole call's output
                held.put(item, self._tail, [torch.cat(later)] if made else later, self._stop)
        elif sum(map(len, pieces)) < self._total:
            held.put(item, _FILLING, pieces)
        elif made:
            whole = schedule.EmbeddingResult(embedding=torch.cat(pieces) if len(pieces) > 1 else pieces[0])
            schedule.embedding_cache.set(self.key, whole)
        return now


def _stocks_key(item: Item) -> Hashable:
    """In its embedding cache, for a request with just this video."""
    key = getattr(item, "cache_key", item.hash)  # SGLang 0.5 has only the hash
    return load(upstream.Schedule).embedding_cache.combine_hashes([key]) if len(item.offsets) > 1 else key


def _needs(model: Any, request: Request) -> Iterator[_Need]:
    for item in request.items:
        first, stop = (rows_between(item, 0, end) for end in (request.start, request.stop))
        if first < stop:
            yield _Need(model, item, first, stop)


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
            room = (budget - size) // steps.rows_each + 2
            if room <= 0:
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
