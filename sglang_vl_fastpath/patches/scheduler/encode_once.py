"""Keeps the part of an item's embedding that later prefill chunks need, so that the tower runs once.

Stock's code still encodes, batches and caches. We only move each request's range of tokens: its start past
what we hold, and its end up to all that the tower will compute anyway.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site

_HELD = "fastpath_held_rows"  # in an item's own __dict__, which is neither hashed, copied nor sent
_PIECES = 8  # in which rows are held, and let go
_MODELS = {f"{name}ForConditionalGeneration" for name in ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Glm4v")}


def chunk_rows(
    site: Site,
    data_embedding_func: Any,
    embedding_items: list[Any],
    items_size: list[int],
    prefix_length: list[int],
    extend_length: list[int],
    items_offset_list: Any,
    input_ids: torch.Tensor,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    def stock(starts: list[int], lengths: list[int]) -> Any:
        return site.original(
            data_embedding_func, embedding_items, items_size, starts, lengths, items_offset_list, input_ids
        )

    if not _is_our_tower(data_embedding_func):
        return stock(prefix_length, extend_length)
    chunks = [
        _Chunk(data_embedding_func.__self__, embedding_items[first:last], start, start + length)
        for first, last, start, length in zip(items_size, items_size[1:], prefix_length, extend_length)
    ]
    if not any(chunk.is_moved for chunk in chunks) or not _may_engage(site.patch):
        return stock(prefix_length, extend_length)
    site.patch.ran()
    if any(chunk.will_hold for chunk in chunks):
        _drop_strays(data_embedding_func.__self__, embedding_items)
    try:
        made, _ = stock([c.made_from for c in chunks], [c.made_until - c.made_from for c in chunks])
        counts = [chunk.made_rows for chunk in chunks]
        if (found := 0 if made is None else len(made)) != sum(counts):
            raise RuntimeError(f"The tower gave {found} rows for {sum(counts)} image or video tokens.")
        shares = [None] * len(chunks) if made is None else made.split(counts)
        rows = [part for chunk, share in zip(chunks, shares) for part in chunk.take(share)]
    except BaseException:
        _forget(embedding_items)
        raise
    return (None if not rows else rows[0] if len(rows) == 1 else torch.cat(rows)), input_ids


def release(site: Site, req: Any, *args: Any, **kwargs: Any) -> Any:
    """A request gives its KV cache back when it ends or is retracted. An abort drops its media first."""
    _forget(getattr(getattr(req, "multimodal_inputs", None), "mm_items", ()))
    return site.original(req, *args, **kwargs)


class _Held:
    """An item's last rows, in pieces with memory of their own: a view would keep the whole batch alive."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.pieces = [piece.clone() for piece in rows.chunk(_PIECES)]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def take(self, left: int, count: int) -> list[torch.Tensor]:
        """The first `count` of the last `left` rows. They are let go, with those before them."""
        taken = []
        for size in (len(self) - left, count):
            taken.clear()
            while size:
                taken.append(self.pieces[0][:size])
                size -= len(taken[-1])
                rest = self.pieces[0][len(taken[-1]) :]
                self.pieces[:1] = [rest] if len(rest) else []
        return taken


_all_held: dict[tuple[int, Any], weakref.WeakSet[_Held]] = defaultdict(weakref.WeakSet)


def _drop_strays(model: Any, items: Sequence[Any]) -> None:
    """One request is in chunks at a time. Any other that holds rows had them cut off by auto-truncation."""
    here = {vars(item).get(_HELD, {}).get(id(model)) for item in items}
    for held in set(_all_held[id(model), items[0].modality]) - here:
        held.pieces.clear()


class _Chunk:
    """Tokens `start` to `stop` of one request, with its items of one modality.

    It reads only what all ranks share: offsets, chunk bounds, and what is held, which follows from those.
    """

    def __init__(self, model: Any, items: Sequence[Any], start: int, stop: int) -> None:
        self._key = id(model)  # a draft model sees the same items, and has a tower of its own
        self._items, self._start, self._stop = items, start, stop
        self._holding: list[Any] = []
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

    def _held(self, item: Any) -> _Held | None:
        return vars(item).get(_HELD, {}).get(self._key)

    def _left(self, item: Any) -> int:
        return _rows(item, self._start, _end(item))

    def _move_range(self) -> None:
        ahead = [item for item in self._items if _end(item) > self._start]
        while ahead and self._left(ahead[0]) <= len(self._held(ahead[0]) or ()):
            self._holding.append(ahead.pop(0))
        for item in self._items:  # the prefix may have moved past what was kept, in either direction
            if not any(item is holding for holding in self._holding):
                vars(item).get(_HELD, {}).pop(self._key, None)
        if self._holding:
            self.made_from = min(_end(self._holding[-1]), self._stop)
        if needed := [item for item in ahead if _rows(item, self.made_from, self._stop)]:
            # If an item has several spans, stock encodes all of the request's items at once.
            all_at_once = any(len(item.offsets) > 1 for item in self._items)
            self.made_until = max(self._stop, _end((ahead if all_at_once else needed)[-1]))

    def take(self, made: torch.Tensor | None) -> list[torch.Tensor]:
        """This chunk's rows, from those held and those just `made`. The rest of `made` is held."""
        parts = []
        for item in self._holding:
            held = vars(item)[_HELD][self._key]
            parts += held.take(self._left(item), _rows(item, self._start, self._stop))
        if made is not None:
            later = [_rows(item, self._stop, self.made_until) for item in self._items]
            now, *rests = made.split([len(made) - sum(later), *later])
            parts.append(now)
            for item, rest in zip(self._items, rests):
                if len(rest):
                    vars(item).setdefault(_HELD, {})[self._key] = held = _Held(rest)
                    _all_held[self._key, item.modality].add(held)
        return [part for part in parts if len(part)]


def _rows(item: Any, start: int, stop: int) -> int:
    """How many of the item's tokens lie in the range."""
    return sum(max(min(last + 1, stop) - max(first, start), 0) for first, last in item.offsets)


def _end(item: Any) -> int:
    return item.offsets[-1][1] + 1


def _forget(items: Sequence[Any]) -> None:
    for item in items:
        vars(item).pop(_HELD, None)


def _are_plain(items: Sequence[Any]) -> bool:
    """Whether all are pixels, whose spans follow each other in the prompt."""
    bounds = [bound for item in items for first, last in item.offsets for bound in (first, last + 0.5)]
    return bounds == sorted(bounds) and all(
        item.offsets and item.precomputed_embeddings is None and item.format.name != "PRECOMPUTED_EMBEDDING"
        for item in items
    )


def _is_our_tower(encode: Any) -> bool:
    """Not for another model, a prefetcher's wrapper, or EVS, which changes the number of tokens."""
    bases = {base.__name__ for base in type(getattr(encode, "__self__", None)).__mro__}
    is_plain = getattr(encode, "__name__", "") in ("get_image_feature", "get_video_feature")
    return is_plain and "EVS" not in bases and not bases.isdisjoint(_MODELS)


def _may_engage(patch: AppliedPatch) -> bool:
    if (doubt := _doubt(patch)) is None or patch.is_named:
        return True
    patch.warn(f"{doubt}, add +encode_once to the setting")
    return False


def _doubt(patch: AppliedPatch) -> str | None:
    from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel

    if get_disagg().disaggregation_mode != "null":
        return "it is untested with prefill/decode disaggregation. To use it all the same"
    # A tower call is a collective, so a rank that made fewer than the others would hang them.
    parallel = get_parallel()
    one_launcher = parallel.nnodes == 1 and get_exec().moe.elastic_ep_backend is None and patch.is_inherited
    return None if parallel.tp_size == 1 or one_launcher else "other ranks may lack it. If every rank has it"
