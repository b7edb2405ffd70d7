"""Remembers what became of the items that a process has prepared lately, so that a miss has its
true cause.
"""

import math
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import cachetools

Outcome = Literal["kept", "no_room", "shared_memory_full", "not_kept"]
# A kept item that is missed was evicted or has expired. `not_kept` is by design, as for an image on a GPU.
REASONS = ("new", "evicted", "expired", "no_room", "shared_memory_full", "not_kept")

_MOST_RECORDS = 1 << 15


@dataclass
class _Record:
    outcome: Outcome
    size: int
    used_at: float


class MissReasons:
    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._lock = threading.Lock()
        self._records: cachetools.LRUCache[str, _Record] = cachetools.LRUCache(_MOST_RECORDS)
        # The size of each item that came again when the budget had not held it. An item that is not asked for
        # within its lifetime would be gone from any cache, and so leaves this one too.
        self._lost: cachetools.TTLCache[str, int] = cachetools.TTLCache(math.inf, lifetime, getsizeof=int)

    @property
    def lost_bytes(self) -> int:
        """The size of the distinct items that a larger budget would have had."""
        with self._lock:
            return int(self._lost.currsize)  # reading the size drops what has expired

    def note_outcome(self, key: str, outcome: Outcome, size: int) -> None:
        with self._lock:
            self._records[key] = _Record(outcome, size, time.monotonic())
        self.note_use([key])

    def note_use(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                if record := self._records.get(key):
                    record.used_at = time.monotonic()
                if size := self._lost.get(key):
                    self._lost[key] = size  # its lifetime starts again

    def explain(self, key: str, is_short_of_shm: bool) -> str:
        """Returns which of `REASONS` made this key a miss."""
        with self._lock:
            record = self._records.get(key)
            if record is None:
                return "new"
            if time.monotonic() - record.used_at >= self._lifetime:
                return "expired"
            if record.outcome == "kept" and is_short_of_shm:
                return "shared_memory_full"
            if record.outcome in ("kept", "no_room"):
                self._lost[key] = record.size
            return "evicted" if record.outcome == "kept" else record.outcome
