"""Keeps the part of an item's embedding that later prefill chunks need, so that the tower runs once.

Stock's code still encodes, batches and caches. We only move each request's range of tokens: its start past
what we hold, and its end up to all that the tower will compute anyway.
"""

from collections.abc import Sequence

import torch

from sglang_vl_fastpath.patcher import metrics
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import held, upstream
from sglang_vl_fastpath.scheduler.figures import PASSES_SAVED
from sglang_vl_fastpath.scheduler.held import Held, Pieces, end_of, rows_between
from sglang_vl_fastpath.scheduler.upstream import Item

_PIECES = 8  # in which rows are held, and let go


class Chunk:
    """Tokens `start` to `stop` of one request, with its items of one modality.

    It reads only what all ranks share: offsets, chunk bounds, and what is held, which follows from those.
    """

    def __init__(self, model: object, items: Sequence[Item], start: int, stop: int) -> None:
        self._key = id(model)  # a draft model sees the same items, and has a tower of its own
        self._items, self._start, self._stop = items, start, stop
        # With the pieces as they are now: branches of a session share items, and may be in one batch.
        self._holding: list[tuple[Item, Held, Pieces]] = []
        self.made_from, self.made_until = start, stop  # the range that stock's code is asked for
        if start < stop and held.are_plain(items):
            self._move_range()
        self.made_rows = sum(rows_between(item, self.made_from, self.made_until) for item in items)

    @property
    def is_moved(self) -> bool:
        return (self.made_from, self.made_until) != (self._start, self._stop) or bool(self._holding)

    @property
    def will_hold(self) -> bool:
        return self.made_until > self._stop

    def passes_saved(self, cache_bytes: int) -> int:
        """A lower bound: an item that fits into stock's embedding cache might have come from there."""
        return sum(
            rows_between(item, 0, end_of(item)) * pieces[0][0].nbytes > cache_bytes
            for item, _, pieces in self._holding
            if rows_between(item, self._start, self._stop)
        )

    def _left(self, item: Item) -> int:
        return rows_between(item, self._start, end_of(item))

    def _move_range(self) -> None:
        ahead = [item for item in self._items if end_of(item) > self._start]
        while ahead and (kept := held.get(ahead[0], self._key)) and self._left(ahead[0]) <= len(kept):
            self._holding.append((ahead.pop(0), kept, kept.pieces))
        for item in self._items:  # the prefix may have moved past what was kept, in either direction
            if not any(item is holding for holding, _, _ in self._holding):
                held.drop(item, self._key)
        if self._holding:
            self.made_from = min(end_of(self._holding[-1][0]), self._stop)
        if needed := [item for item in ahead if rows_between(item, self.made_from, self._stop)]:
            # If an item has several spans, stock encodes all of the request's items at once.
            all_at_once = any(len(item.offsets) > 1 for item in self._items)
            self.made_until = max(self._stop, end_of((ahead if all_at_once else needed)[-1]))

    def take(self, made: torch.Tensor | None) -> list[torch.Tensor]:
        """This chunk's rows, from those held and those just `made`. The rest of `made` is held."""
        parts = []
        for item, kept, pieces in self._holding:
            _, unused = held.cut(pieces, sum(map(len, pieces)) - self._left(item))
            now, kept.pieces = held.cut(unused, rows_between(item, self._start, self._stop))
            parts += now
        if made is not None:
            later = [rows_between(item, self._stop, self.made_until) for item in self._items]
            first, *rests = made.split([len(made) - sum(later), *later])
            parts.append(first)
            for item, rest in zip(self._items, rests):
                if len(rest):  # in memory of their own, since a view would keep the whole batch alive
                    held.put(item, self._key, [piece.clone() for piece in rest.chunk(_PIECES)])
        return [part for part in parts if len(part)]


def begin(patch: AppliedPatch, model: object, chunks: Sequence[Chunk], items: Sequence[Item]) -> None:
    patch.ran()
    if metrics.is_started:
        room = getattr(load(upstream.Schedule).embedding_cache, "max_size", 0)
        PASSES_SAVED.add(sum(chunk.passes_saved(room) for chunk in chunks))
    if any(chunk.will_hold for chunk in chunks):
        held.drop_strays(id(model), items)


def finish(chunks: Sequence[Chunk], made: torch.Tensor | None) -> list[Pieces]:
    """Each chunk's rows, once stock's code has `made` those of the moved ranges."""
    counts = [chunk.made_rows for chunk in chunks]
    found = 0 if made is None else len(made)
    if found != sum(counts):
        raise RuntimeError(f"The tower gave {found} rows for {sum(counts)} image or video tokens.")
    shares = [None] * len(chunks) if made is None else made.split(counts)
    return [chunk.take(share) for chunk, share in zip(chunks, shares)]
