"""Keeps a tower's output in host memory, within a budget.

Rows leave the GPU on a side stream, into pinned memory. A thread moves those used longest ago to pageable
memory. The scheduler's thread copies only when it finds rows there, and pins them again.
"""

import functools
import queue
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import cachetools
import torch

from sglang_vl_fastpath.scheduler.embedding import features
from sglang_vl_fastpath.scheduler.metrics import EMBEDDING_BUDGET, EMBEDDING_BYTES
from sglang_vl_fastpath.telemetry.log import logger

_MOST_IN_TRANSIT = 512 << 20  # bytes that wait to leave pinned memory. That is two of an H100's chunks
_MOST_PINNED = 2 << 30  # bytes of the rows that were used last, so that a hit needs no copy on the host
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 30  # seconds between two looks for what has expired


@dataclass(eq=False)
class Piece:
    """Consecutive rows of one item."""

    first: int
    rows: torch.Tensor
    copied: torch.cuda.Event | None = None
    gpu: torch.device | None = None


Run = tuple[int, int, Piece | None]  # the first row, the row after the last, and the piece that has them


class HostRows:
    """The kept rows of one rank. An item goes as a whole, when it is the least recently used or
    has expired.
    """

    def __init__(self, budget: int, lifetime: float) -> None:
        self.budget, self._lifetime = budget, lifetime
        self._items: cachetools.TTLCache[Hashable, tuple[Piece, ...]] = cachetools.TTLCache(
            budget, lifetime, getsizeof=lambda pieces: sum(piece.rows.nbytes for piece in pieces)
        )
        self._lock, self._in_transit = threading.Lock(), 0
        self._most_pinned = min(_MOST_PINNED, budget // 2)
        self._pinned: OrderedDict[weakref.ref[Piece], int] = OrderedDict()  # sizes, least recently used first
        self._pinned_bytes = 0
        self.to_unpin: queue.Queue[Piece] = queue.Queue()
        threading.Thread(target=self._unpin_queued, name="fastpath-embeddings", daemon=True).start()
        self.report()

    @property
    def size(self) -> int:
        with self._lock:
            return int(self._items.currsize)  # reading the size drops what has expired

    @property
    def is_busy(self) -> bool:
        return self._in_transit > _MOST_IN_TRANSIT

    def find(self, key: Hashable, first: int, stop: int) -> list[Run] | None:
        """Returns the runs that make up rows `first` to `stop` of an item, or None if any row is missing."""
        with self._lock:
            if pieces := self._items.get(key, ()):
                self._items[key] = pieces  # its lifetime starts again
        runs = list(_runs(pieces, first, stop))
        if not all(piece for _, _, piece in runs):
            return None
        for _, _, piece in runs:
            if piece and piece.gpu:
                self._keep_pinned(piece)
        return runs

    def keep(self, key: Hashable, first: int, rows: torch.Tensor) -> None:
        """Keeps those of the `rows` that the item lacks. They start at its row `first`."""
        with self._lock:
            pieces = self._items.get(key, ())
        gaps = [(start, stop) for start, stop, piece in _runs(pieces, first, first + len(rows)) if not piece]
        new = [_start_download(start, rows[start - first : stop - first]) for start, stop in gaps]
        with self._lock:
            self._items[key] = tuple(sorted([*pieces, *new], key=lambda piece: piece.first))
        for piece in new:
            if piece.gpu:
                self._keep_pinned(piece)
            else:
                self._queue_unpinning(piece)
        self.report()

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
        self.report()

    def report(self) -> None:
        EMBEDDING_BYTES.set(self.size)
        EMBEDDING_BUDGET.set(self.budget)

    def _keep_pinned(self, piece: Piece) -> None:
        """Pins the piece, and unpins those used longest ago. Only the scheduler's thread calls this."""
        size = 1 << (piece.rows.nbytes - 1).bit_length()  # as torch rounds a pinned block
        if size > self._most_pinned:
            if piece.rows.is_pinned():
                self._queue_unpinning(piece)
            return
        if not piece.rows.is_pinned():
            piece.rows = piece.rows.pin_memory()
        self._pinned_bytes += size - self._pinned.pop(weakref.ref(piece), 0)
        self._pinned[weakref.ref(piece)] = size
        while self._pinned_bytes > self._most_pinned:
            reference, size = self._pinned.popitem(last=False)
            self._pinned_bytes -= size
            if oldest := reference():
                self._queue_unpinning(oldest)

    def _queue_unpinning(self, piece: Piece) -> None:
        with self._lock:
            self._in_transit += piece.rows.nbytes
        self.to_unpin.put(piece)

    def _unpin_queued(self) -> None:
        """Moves pieces to pageable memory, and lets items expire. Runs in a thread of its own."""
        pause = min(max(self._lifetime / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        while True:
            try:
                self._unpin(self.to_unpin.get(timeout=pause))
            except queue.Empty:
                self.report()

    def _unpin(self, piece: Piece) -> None:
        rows = piece.rows
        try:
            if piece.copied:
                torch.cuda.set_device(piece.gpu)  # or this thread would take memory on the first GPU
                piece.copied.synchronize()
            # In NumPy, since torch's copy would wake every OpenMP thread.
            piece.rows = torch.from_numpy(rows.view(torch.uint8).numpy().copy()).view(rows.dtype)
        except Exception as error:  # the piece still serves from where it is
            logger.warning("a kept embedding stays in pinned memory: %r", error)
        with self._lock:
            self._in_transit -= rows.nbytes
        self.to_unpin.task_done()


def upload(runs: Sequence[Run], device: torch.device) -> list[torch.Tensor]:
    """Returns the runs' rows on the device.

    On a CPU they are the kept tensors, which the caller must copy.
    """
    found = []
    for start, stop, piece in runs:
        assert piece is not None
        if piece.copied:
            torch.cuda.current_stream(device).wait_event(piece.copied)
        found.append(piece.rows[start - piece.first : stop - piece.first])
    return features.upload(found, device)


def _runs(pieces: Sequence[Piece], first: int, stop: int) -> Iterator[Run]:
    """Yields the runs that cover rows `first` to `stop`. A gap is a run without a piece."""
    for piece in pieces:
        start, end = max(piece.first, first), min(piece.first + len(piece.rows), stop)
        if start < end:
            if first < start:
                yield first, start, None
            yield start, end, piece
            first = end
    if first < stop:
        yield first, stop, None


def _start_download(first: int, rows: torch.Tensor) -> Piece:
    """Returns a piece whose copy from the GPU has been queued on a side stream."""
    rows = rows.detach().contiguous()
    if rows.is_cpu:
        return Piece(first, rows)
    side = _side_stream(rows.device)
    side.wait_stream(torch.cuda.current_stream(rows.device))
    with torch.cuda.stream(side):
        pinned = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)
        pinned.copy_(rows, non_blocking=True)
    rows.record_stream(side)  # or the language model could get this memory during the copy
    copied = torch.cuda.Event(blocking=True)  # the thread that waits for it sleeps
    copied.record(side)
    return Piece(first, pinned, copied, rows.device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
