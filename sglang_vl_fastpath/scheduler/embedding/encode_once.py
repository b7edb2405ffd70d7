"""Keeps the part of an item's embedding that later prefill chunks need, so that the tower runs once.

Stock's code still encodes, batches and caches. We only move each request's range of tokens: its start past
the rows that are carried over, and its end up to all that the tower will compute anyway.
"""

from collections.abc import Sequence

import torch

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.embedding import carry_over
from sglang_vl_fastpath.scheduler.embedding.carry_over import CarriedRows, Pieces, end_of, rows_between
from sglang_vl_fastpath.scheduler.metrics import PASSES_SAVED
from sglang_vl_fastpath.scheduler.upstream import Item
from sglang_vl_fastpath.telemetry import metrics

_PIECES = 8  # carried rows are split into so many tensors, so that each chunk frees some


class Chunk:
    """Tokens `start` to `stop` of one request, with its items of one modality.

    It reads only what all ranks share: offsets, chunk bounds, and the carried rows, which follow from those.
    """

    def __init__(self, model: object, items: Sequence[Item], start: int, stop: int) -> None:
        self._key = id(model)  # a draft model sees the same items, and has a tower of its own
        self._items = items
        self._start = start
        self._stop = stop
        # Each item that carries rows, with a snapshot of its pieces: a session's branches may share an item.
        self._carrying: list[tuple[Item, CarriedRows, Pieces]] = []
        self.made_from, self.made_until = start, stop  # the range that stock's code is asked for
        if start < stop and carry_over.are_plain(items):
            self._move_range()
        self.made_rows = sum(rows_between(item, self.made_from, self.made_until) for item in items)

    @property
    def is_moved(self) -> bool:
        return (self.made_from, self.made_until) != (self._start, self._stop) or bool(self._carrying)

    @property
    def will_carry(self) -> bool:
        return self.made_until > self._stop

    def passes_saved(self, cache_bytes: int) -> int:
        """Returns a lower bound, since an item that fits stock's embedding cache might have
        come from there.
        """
        return sum(
            rows_between(item, 0, end_of(item)) * pieces[0][0].nbytes > cache_bytes
            for item, _, pieces in self._carrying
            if rows_between(item, self._start, self._stop)
        )

    def _rows_left(self, item: Item) -> int:
        return rows_between(item, self._start, end_of(item))

    def _move_range(self) -> None:
        """Starts the range after the carried rows, and ends it after all that the tower computes anyway."""
        ahead = [item for item in self._items if end_of(item) > self._start]
        while (
            ahead
            and (carried := carry_over.get(ahead[0], self._key))
            and self._rows_left(ahead[0]) <= len(carried)
        ):
            self._carrying.append((ahead.pop(0), carried, carried.pieces))
        for item in self._items:  # the prefix may have moved past what was carried, in either direction
            if not any(item is carrier for carrier, _, _ in self._carrying):
                carry_over.drop(item, self._key)
        if self._carrying:
            self.made_from = min(end_of(self._carrying[-1][0]), self._stop)
        if needed := [item for item in ahead if rows_between(item, self.made_from, self._stop)]:
            # If an item has several spans, stock encodes all of the request's items at once.
            all_at_once = any(len(item.offsets) > 1 for item in self._items)
            self.made_until = max(self._stop, end_of((ahead if all_at_once else needed)[-1]))

    def take(self, made: torch.Tensor | None) -> list[torch.Tensor]:
        """Returns this chunk's rows, from the carried ones and those just `made`.

        The rest is carried over.
        """
        rows = []
        for item, carried, pieces in self._carrying:
            _, unused = carry_over.cut(pieces, sum(map(len, pieces)) - self._rows_left(item))
            now, carried.pieces = carry_over.cut(unused, rows_between(item, self._start, self._stop))
            rows += now
        if made is not None:
            later = [rows_between(item, self._stop, self.made_until) for item in self._items]
            first, *rests = made.split([len(made) - sum(later), *later])
            rows.append(first)
            for item, rest in zip(self._items, rests):
                if len(rest):  # the rows are cloned, since a view would keep the whole batch alive
                    carry_over.put(item, self._key, [piece.clone() for piece in rest.chunk(_PIECES)])
        return [piece for piece in rows if len(piece)]


def begin(patch: AppliedPatch, model: object, chunks: Sequence[Chunk], items: Sequence[Item]) -> None:
    """Counts the batch, and frees rows that no request will ask for."""
    patch.count_fast()
    if metrics.is_started:
        room = getattr(load(upstream.Schedule).embedding_cache, "max_size", 0)
        PASSES_SAVED.add(sum(chunk.passes_saved(room) for chunk in chunks))
    if any(chunk.will_carry for chunk in chunks):
        carry_over.drop_strays(id(model), items)


def finish(chunks: Sequence[Chunk], made: torch.Tensor | None) -> list[Pieces]:
    """Returns each chunk's rows, once stock's code has `made` those of the moved ranges."""
    counts = [chunk.made_rows for chunk in chunks]
    found = 0 if made is None else len(made)
    if found != sum(counts):
        raise RuntimeError(f"The tower gave {found} rows for {sum(counts)} image or video tokens.")
    shares = [None] * len(chunks) if made is None else made.split(counts)
    return [chunk.take(share) for chunk, share in zip(chunks, shares)]
