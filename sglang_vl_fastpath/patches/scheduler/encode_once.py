"""Keeps the part of an item's embedding that later prefill chunks need, so that the tower runs once.

Stock's code still encodes, batches and caches. We only move each request's range of tokens: its start past
what we hold, and its end up to all that the tower will compute anyway.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from sglang_vl_fastpath.patcher import metrics
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import TOWERS
from sglang_vl_fastpath.patches.reporting.figures import PASSES_SAVED
from sglang_vl_fastpath.patches.upstream import Item

Pieces = list[torch.Tensor]

_HELD = "fastpath_held_rows"  # in an item's own __dict__, which is neither hashed, copied nor sent
_PIECES = 8  # in which rows are held, and let go
_MODELS = {family.model_class for family in TOWERS.values()}


def chunk_rows(
    site: Site,
    data_embedding_func: Callable[..., object],
    embedding_items: list[Item],
    items_size: list[int],
    prefix_length: list[int],
    extend_length: list[int],
    items_offset_list: object,
    input_ids: torch.Tensor,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    def stock(starts: list[int], lengths: list[int]) -> tuple[torch.Tensor | None, torch.Tensor]:
        return site.original(
            data_embedding_func, embedding_items, items_size, starts, lengths, items_offset_list, input_ids
        )

    if (model := _model_of(data_embedding_func)) is None:
        site.patch.left()
        return stock(prefix_length, extend_length)
    chunks = [
        _Chunk(model, embedding_items[first:last], start, start + length)
        for first, last, start, length in zip(items_size, items_size[1:], prefix_length, extend_length)
    ]
    if not any(chunk.is_moved for chunk in chunks) or not may_engage(site.patch):
        site.patch.left()
        return stock(prefix_length, extend_length)
    site.patch.ran()
    if metrics.is_started:
        room = getattr(load(upstream.Schedule).embedding_cache, "max_size", 0)
        PASSES_SAVED.add(sum(chunk.passes_saved(room) for chunk in chunks))
    if any(chunk.will_hold for chunk in chunks):
        _drop_strays(model, embedding_items)
    try:
        made, input_ids = stock([c.made_from for c in chunks], [c.made_until - c.made_from for c in chunks])
        counts = [chunk.made_rows for chunk in chunks]
        if (found := 0 if made is None else len(made)) != sum(counts):
            raise RuntimeError(f"The tower gave {found} rows for {sum(counts)} image or video tokens.")
        shares = [None] * len(chunks) if made is None else made.split(counts)
        rows = [part for chunk, share in zip(chunks, shares) for part in chunk.take(share)]
    except BaseException:
        _forget(embedding_items)
        raise
    return (None if not rows else rows[0] if len(rows) == 1 else torch.cat(rows)), input_ids


def release(site: Site, req: upstream.ScheduledRequest, *args: object, **kwargs: object) -> object:
    """A request gives its KV cache back when it ends or is retracted. An abort drops its media first."""
    if req.multimodal_inputs is not None:
        _forget(req.multimodal_inputs.mm_items)
    return site.original(req, *args, **kwargs)


class _Held:
    """An item's last rows, in pieces with memory of their own: a view would keep the whole batch alive."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.pieces = [piece.clone() for piece in rows.chunk(_PIECES)]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))


def _held(item: Item, model_id: int) -> _Held | None:
    return vars(item).get(_HELD, {}).get(model_id)


def _cut(pieces: Pieces, count: int) -> tuple[Pieces, Pieces]:
    """The first `count` rows, and the rest."""
    before, after = [], []
    for piece in pieces:
        before.append(piece[:count])
        after.append(piece[count:])
        count -= len(before[-1])
    return [piece for piece in before if len(piece)], [piece for piece in after if len(piece)]


_all_held: dict[tuple[int, object], weakref.WeakSet[_Held]] = defaultdict(weakref.WeakSet)


def _drop_strays(model: object, items: Sequence[Item]) -> None:
    """One request is in chunks at a time. Any other that holds rows had them cut off by auto-truncation."""
    here = {_held(item, id(model)) for item in items}
    for held in set(_all_held[id(model), items[0].modality]) - here:
        held.pieces = []


class _Chunk:
    """Tokens `start` to `stop` of one request, with its items of one modality.

    It reads only what all ranks share: offsets, chunk bounds, and what is held, which follows from those.
    """

    def __init__(self, model: object, items: Sequence[Item], start: int, stop: int) -> None:
        self._key = id(model)  # a draft model sees the same items, and has a tower of its own
        self._items, self._start, self._stop = items, start, stop
        # With the pieces as they are now: branches of a session share items, and may be in one batch.
        self._holding: list[tuple[Item, _Held, Pieces]] = []
        self.made_from, self.made_until = start, stop  # the range that stock's code is asked for
        if start < stop and _are_plain(items):
            self._move_range()
        self.made_rows = sum(_rows(item, self.made_from, self.made_until) for item in items)

    @property
    def is_moved(self) -> bool:
        return (self.made_from, self.made_until) != (self._start, self._stop) or bool(self._holding)

    @property
    def will_hold(self) -> bool:
        return self.made_until > self._stop

    def passes_saved(self, cache_bytes: int) -> int:
        """A lower bound: an item that fits into stock's embedding cache might have come from there."""
        return sum(
            _rows(item, 0, _end(item)) * pieces[0][0].nbytes > cache_bytes
            for item, _, pieces in self._holding
            if _rows(item, self._start, self._stop)
        )

    def _left(self, item: Item) -> int:
        return _rows(item, self._start, _end(item))

    def _move_range(self) -> None:
        ahead = [item for item in self._items if _end(item) > self._start]
        while ahead and (held := _held(ahead[0], self._key)) and self._left(ahead[0]) <= len(held):
            self._holding.append((ahead.pop(0), held, held.pieces))
        for item in self._items:  # the prefix may have moved past what was kept, in either direction
            if not any(item is holding for holding, _, _ in self._holding):
                vars(item).get(_HELD, {}).pop(self._key, None)
        if self._holding:
            self.made_from = min(_end(self._holding[-1][0]), self._stop)
        if needed := [item for item in ahead if _rows(item, self.made_from, self._stop)]:
            # If an item has several spans, stock encodes all of the request's items at once.
            all_at_once = any(len(item.offsets) > 1 for item in self._items)
            self.made_until = max(self._stop, _end((ahead if all_at_once else needed)[-1]))

    def take(self, made: torch.Tensor | None) -> list[torch.Tensor]:
        """This chunk's rows, from those held and those just `made`. The rest of `made` is held."""
        parts = []
        for item, held, pieces in self._holding:
            _, unused = _cut(pieces, sum(map(len, pieces)) - self._left(item))
            now, held.pieces = _cut(unused, _rows(item, self._start, self._stop))
            parts += now
        if made is not None:
            later = [_rows(item, self._stop, self.made_until) for item in self._items]
            first, *rests = made.split([len(made) - sum(later), *later])
            parts.append(first)
            for item, rest in zip(self._items, rests):
                if len(rest):
                    vars(item).setdefault(_HELD, {})[self._key] = held = _Held(rest)
                    _all_held[self._key, item.modality].add(held)
        return [part for part in parts if len(part)]


def _rows(item: Item, start: int, stop: int) -> int:
    """How many of the item's tokens lie in the range."""
    return sum(max(min(last + 1, stop) - max(first, start), 0) for first, last in item.offsets)


def _end(item: Item) -> int:
    return item.offsets[-1][1] + 1


def _forget(items: Sequence[Item]) -> None:
    for item in items:
        vars(item).pop(_HELD, None)


def _are_plain(items: Sequence[Item]) -> bool:
    """Whether all are pixels, whose spans follow each other in the prompt."""
    bounds = [bound for item in items for first, last in item.offsets for bound in (first, last + 0.5)]
    return bounds == sorted(bounds) and all(
        item.offsets and item.precomputed_embeddings is None and item.format.name != "PRECOMPUTED_EMBEDDING"
        for item in items
    )


def _model_of(encode: Callable[..., object]) -> object:
    """None for another model, a prefetcher's wrapper, or EVS, which changes the number of tokens."""
    model = getattr(encode, "__self__", None)
    is_plain = getattr(encode, "__name__", "") in ("get_image_feature", "get_video_feature")
    is_ours = any(base.__name__ in _MODELS for base in type(model).__mro__)
    return model if is_plain and is_ours and not isinstance(model, load(upstream.Pruning).EVS) else None


def may_engage(patch: AppliedPatch) -> bool:
    try:
        doubt = _doubt(patch)
    except AttributeError as error:  # SGLang makes its groups of settings at run time
        doubt = f"SGLang's settings cannot be read ({error}). If every rank has it"
    if doubt is None or patch.is_named:
        return True
    patch.warn(f"{doubt}, add +encode_once to the setting")
    return False


def _doubt(patch: AppliedPatch) -> str | None:
    context = load(upstream.Context)
    if context.get_disagg().disaggregation_mode != "null":
        return "it is untested with prefill/decode disaggregation. To use it all the same"
    # A tower call is a collective, so a rank that made fewer than the others would hang them.
    parallel, is_elastic = context.get_parallel(), context.get_exec().moe.elastic_ep_backend is not None
    one_launcher = parallel.nnodes == 1 and not is_elastic and patch.is_inherited
    return None if parallel.tp_size == 1 or one_launcher else "other ranks may lack it. If every rank has it"


def stock_slices_by_range() -> bool:
    """The probe: whatever range it is asked for, stock's code gives those rows, request after request."""
    schedule, make = load(upstream.Schedule), load(upstream.Items).MultimodalDataItem
    spans = [[(1, 3), (6, 8)], [(2, 4)], [(6, 9)]]  # a video in one request, and two items in the next
    items = [
        make(modality=load(upstream.Kinds).Modality.VIDEO, offsets=s, hash=i + 1) for i, s in enumerate(spans)
    ]
    for item in items:
        item.set_pad_value()

    def encode(some: list[Item]) -> torch.Tensor:
        tokens = [token for item in some for first, last in item.offsets for token in range(first, last + 1)]
        return torch.tensor(tokens, device="cpu")[:, None]

    def is_right() -> bool:
        offsets, ids = [spans[0], spans[1] + spans[2]], torch.zeros(1, device="cpu")
        rows, same = schedule._get_chunked_prefill_embedding(
            encode, items, [0, 1, 3], [3, 4], [5, 4], offsets, ids
        )
        return same is ids and rows.flatten().tolist() == [3, 6, 7, 4, 6, 7]

    cache, results = schedule.embedding_cache, []
    try:
        for room in (0, 1 << 20):  # with room, the second call is served from the cache
            schedule.embedding_cache = schedule.MultiModalStaticCache(room)
            results += [is_right(), is_right()]
    finally:
        schedule.embedding_cache = cache
    return all(results)
