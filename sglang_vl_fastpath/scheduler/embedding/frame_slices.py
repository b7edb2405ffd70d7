"""Encodes just the frames that a prefill chunk needs. Attention never leaves a time step, so none is missed.

Like `encode_once`, it reads only what all ranks share: offsets, grids, chunk bounds and the embedding cache.
"""

import copy
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.common import time_steps
from sglang_vl_fastpath.common.families import TOWERS, TowerFamily, inherits_unchanged
from sglang_vl_fastpath.common.graph_mode import is_in_vit_graph_mode
from sglang_vl_fastpath.common.item_marks import is_only_a_start, whole_rows
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.embedding import carry_over, features, ranks
from sglang_vl_fastpath.scheduler.embedding.carry_over import Pieces, rows_between
from sglang_vl_fastpath.scheduler.embedding.known_rows import RunTower
from sglang_vl_fastpath.scheduler.metrics import PASSES_SAVED
from sglang_vl_fastpath.scheduler.upstream import Encode, Item

# The most tokens in one call of the tower, unless two time steps have more. It is an H100's default chunk.
BUDGET = 8192

FIRST_PATCH = "fastpath_first_patch"  # in a slice's data: where it starts in its video

_GRID = "video_grid_thw"
_FILLING = "filling"  # rows on their way into the embedding cache, which a draft model shares as in stock
_PINNED = "_sglang_dp_encoder_rank"  # only that rank still has the item's feature


class TokenRange(NamedTuple):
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

    def between(self, start: int, stop: int) -> "_Steps":
        _, height, width = self.grid
        return self._replace(
            first_patch=self.first_patch + start * height * width, grid=(stop - start, height, width)
        )

    def shares(self, count: int) -> list["_Steps"]:
        """Returns at most `count` consecutive parts of about the same length."""
        bounds = sorted({self.grid[0] * number // count for number in range(count + 1)})
        return [self.between(start, stop) for start, stop in pairwise(bounds)]

    def as_item(self, device: torch.device) -> Item:
        feature = features.materialize(self.item, device)
        clone = copy.copy(self.item)
        clone.feature = feature[self.first_patch : self.first_patch + math.prod(self.grid)]
        clone.model_specific_data = self.item.model_specific_data | {
            _GRID: torch.tensor([self.grid], device="cpu"),
            FIRST_PATCH: self.first_patch,
        }
        return clone


def why_not(patch: AppliedPatch, encode: Encode | None) -> str | None:
    """Returns why the videos of the model that has this `get_video_feature` cannot be sliced, or None."""
    tower = getattr(getattr(encode, "__self__", None), "visual", None)
    if encode is None or tower is None:
        return "the model has no tower"
    if is_in_vit_graph_mode(tower):  # SGLang 0.5 then writes every call's output to one buffer
        return "ViT graph mode is on"
    family = next((family for family in TOWERS.values() if _is_its_tower(family, encode, tower)), None)
    if family is None:
        return f"{type(tower).__name__} is not covered"
    return time_steps.why_they_stay_together(patch, family)


def choose_requests(
    patch: AppliedPatch | None, encode: Encode, requests: Sequence[TokenRange]
) -> dict[int, TokenRange]:
    """Returns the requests whose videos are to be sliced, by their index in the batch."""
    if patch is None or getattr(encode, "__name__", "") != "get_video_feature":
        return {}
    model = encode.__self__  # type: ignore[attr-defined]
    if ranks.sharing_the_encoding(model) == 1 and _suits_stock(requests):
        return {}
    if reason := why_not(patch, encode):
        patch.count_fallback(reason)
        return {}
    tower = model.visual
    chosen = {}
    for index, request in enumerate(requests):
        items = request.items
        if items and carry_over.are_plain(items) and all(_is_regular(item, tower) for item in items):
            chosen[index] = request
    return chosen


def _suits_stock(requests: Sequence[TokenRange]) -> bool:
    """Returns whether the batch has only whole, short clips, which stock caches one by one."""
    total = 0
    for request in requests:
        if any(map(is_only_a_start, request.items)):  # stock would cache it as the whole video
            return False
        # Stock would keep these videos under one key, and so find none of them beside other videos.
        if len(request.items) > 1 and any(len(item.offsets) > 1 for item in request.items):
            return False
        needed = sum(rows_between(item, request.start, request.stop) for item in request.items)
        all_rows = sum(last + 1 - first for item in request.items for first, last in item.offsets)
        if 0 < needed < all_rows:
            return False
        total += needed
    return total <= BUDGET


def encode_slices(
    model: Any, requests: dict[int, TokenRange], run_tower: RunTower, device: torch.device
) -> dict[int, Pieces]:
    """Returns each request's rows in this batch, by its index."""
    num_ranks = ranks.sharing_the_encoding(model)
    needs = {index: list(_needs(model, request)) for index, request in requests.items()}
    budget = min(sum(request.stop - request.start for request in requests.values()), BUDGET)
    # A video's first request may put it into the embedding cache, where its other requests then find it.
    firsts: dict[Hashable, _Need] = {}
    others = []
    for need in chain(*needs.values()):
        if firsts.setdefault(need.key, need) is not need:
            others.append(need)
    made: dict[Hashable, Pieces] = {}
    taken: dict[_Need, Pieces] = {}
    for wave in (list(firsts.values()), others):
        for need in wave:
            need.look_in_the_cache()
        # The samples of one prompt need the same steps, and share them.
        wanted: dict[Hashable, list[_Steps]] = {
            need.work: need.missing for need in wave if need.work not in made
        }
        made |= _encoded(wanted, budget, num_ranks, run_tower, device)
        taken |= {need: need.take(made[need.work]) for need in wave}
    return {index: [piece for need in own for piece in taken[need]] for index, own in needs.items()}


def _encoded(
    wanted: Mapping[Hashable, list[_Steps]],
    budget: int,
    num_ranks: int,
    run_tower: RunTower,
    device: torch.device,
) -> dict[Hashable, Pieces]:
    """Returns the rows of each wanted list of steps. A call of the tower has about `budget` rows."""
    made: dict[Hashable, Pieces] = {work: [] for work in wanted}
    for whole_call in _calls(wanted, budget, num_ranks):
        # SGLang gives a rank whole items, so each rank gets an item with its share of the steps.
        call = [(work, share) for work, steps in whole_call for share in steps.shares(num_ranks)]
        output = run_tower([steps.as_item(device) for _, steps in call])
        for (work, _), share in zip(call, output.split([steps.rows for _, steps in call])):
            made[work].append(share)
    return made


def drop_strays(model: object, items: Sequence[Item]) -> None:
    for key in (_FILLING, _tail_key(model)):
        carry_over.drop_strays(key, items)


def _tail_key(model: object) -> Hashable:
    return "tail", id(model)  # a draft model has a tower of its own


class _Need:
    """Rows `first` to `stop` of one item, which a request needs in this batch."""

    def __init__(self, model: Any, item: Item, first: int, stop: int) -> None:
        self._item = item
        self._tail = _tail_key(model)
        self._first = first
        self._stop = stop
        self.key = _stocks_key(item)
        self._videos = list(_videos(item, model.visual))
        self._total = whole_rows(item)
        self._num_ranks = ranks.sharing_the_encoding(model)
        self._start_with(*self._carried())

    def _carried(self) -> tuple[Pieces, int]:
        """Returns the carried rows that reach the first needed one, and the number of their first row."""
        for key in (_FILLING, self._tail):
            carried = carry_over.get(self._item, key)
            # The prefix cache may have moved the request on.
            if carried and carried.first <= self._first <= carried.first + len(carried):
                return carried.pieces, carried.first
        return [], self._first

    def look_in_the_cache(self) -> None:
        cached = load(upstream.Schedule).embedding_cache.get_single(self.key)
        if cached is not None and cached.embedding.shape[:-1] == (self._total,):
            self._start_with([cached.embedding], 0)

    def _start_with(self, known: Pieces, origin: int) -> None:
        """Notes the rows that are at hand from row `origin` on, and which steps are then missing."""
        first = origin + sum(map(len, known))
        self.missing, first_missing = _steps_between(self._videos, first, self._stop, self._num_ranks)
        self._known, self._origin = known, origin if known else first_missing
        self.work = (self.key, self._total, first_missing, sum(steps.rows for steps in self.missing))

    def take(self, made: Pieces) -> Pieces:
        """Returns the needed rows. It carries over the rest of the last step, or all rows that will be
        cached.
        """
        schedule = load(upstream.Schedule)
        item = self._item
        pieces = [*self._known, *made]
        now, later = carry_over.cut(
            carry_over.cut(pieces, self._first - self._origin)[1], self._stop - self._first
        )
        fits = self._total * pieces[0][0].nbytes <= schedule.embedding_cache.max_size
        if self._first and not fits:
            PASSES_SAVED.add()
        carry_over.drop(item, _FILLING)
        carry_over.drop(item, self._tail)
        if not fits or self._origin:
            if later:  # new rows are copied, since a view would keep the whole call's output
                carry_over.put(item, self._tail, [torch.cat(later)] if made else later, self._stop)
        elif sum(map(len, pieces)) < self._total:
            carry_over.put(item, _FILLING, pieces)
        elif made:
            result = schedule.EmbeddingResult(embedding=torch.cat(pieces) if len(pieces) > 1 else pieces[0])
            schedule.embedding_cache.set(self.key, result)
        return now


def _stocks_key(item: Item) -> Hashable:
    """Returns the key that stock's embedding cache uses for a request with just this video."""
    key = getattr(item, "cache_key", item.hash)  # SGLang 0.5 has only the hash
    return load(upstream.Schedule).embedding_cache.combine_hashes([key]) if len(item.offsets) > 1 else key


def _needs(model: Any, request: TokenRange) -> Iterator[_Need]:
    for item in request.items:
        first, stop = (rows_between(item, 0, end) for end in (request.start, request.stop))
        if first < stop:
            yield _Need(model, item, first, stop)


def _videos(item: Item, tower: upstream.Tower) -> Iterator[_Steps]:
    first_patch = 0
    for steps, height, width in item.model_specific_data[_GRID].tolist():
        yield _Steps(item, first_patch, (steps, height, width), height * width // tower.spatial_merge_size**2)
        first_patch += steps * height * width


def _steps_between(
    videos: Sequence[_Steps], first: int, stop: int, num_ranks: int
) -> tuple[list[_Steps], int]:
    """Returns the whole steps that cover rows `first` to `stop`, and the row at which those begin.

    Later steps are added where that gives each of `num_ranks` ranks the same number.
    """
    found = []
    begin = first
    video_start = 0
    for video in videos:
        low, high = max(first - video_start, 0), min(stop - video_start, video.rows)
        if low < high:
            start = low // video.rows_each
            count = math.ceil(high / video.rows_each) - start
            found.append(video.between(start, min(start + count + -count % num_ranks, video.grid[0])))
            begin -= low % video.rows_each
        video_start += video.rows
    return found, begin


def _calls(
    wanted: Mapping[Hashable, list[_Steps]], budget: int, num_ranks: int
) -> Iterator[list[tuple[Hashable, _Steps]]]:
    """Yields the steps for each call of the tower."""
    call: list[tuple[Hashable, _Steps]] = []
    size = 0
    for work, steps in ((work, steps) for work, needed in wanted.items() for steps in needed):
        while steps.rows:
            # A chunk as large as the budget may begin and end inside a step, and is still one call.
            room = (budget - size) // steps.rows_each + 2
            if room <= 0:
                yield call
                call, size = [], 0
                continue
            count = min(room + -room % num_ranks, steps.grid[0])
            call.append((work, steps.between(0, count)))
            size += count * steps.rows_each
            steps = steps.between(count, steps.grid[0])
    if call:
        yield call


def _is_its_tower(family: TowerFamily, encode: Encode, tower: object) -> bool:
    definer = next(base for base in type(tower).__mro__ if "forward" in vars(base))
    return definer.__name__ == family.tower_class and inherits_unchanged(
        encode, family, ["get_video_feature"]
    )


def _is_regular(item: Item, tower: upstream.Tower) -> bool:
    """Returns whether the grid accounts for every token and patch. A client's own input may be anything."""
    grid, merge = item.model_specific_data.get(_GRID), tower.spatial_merge_size
    if _PINNED in item.model_specific_data or not isinstance(grid, torch.Tensor) or grid.shape[1:] != (3,):
        return False
    sizes = grid.tolist()
    patches = sum(map(math.prod, sizes))
    is_tensor = isinstance(item.feature, torch.Tensor)
    return (
        not grid.is_floating_point()
        and all(min(size) > 0 and size[1] % merge == size[2] % merge == 0 for size in sizes)
        and patches == rows_between(item, 0, carry_over.end_of(item)) * merge**2
        and (item.feature.shape[:-1] == (patches,) if is_tensor else item.has_cuda_ipc_proxy())
    )
