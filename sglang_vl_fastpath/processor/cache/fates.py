"""What became of the items that a worker has made lately, so that a miss can be counted by its real cause."""

import math
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import cachetools

Outcome = Literal["kept", "no_room", "shared_memory_full", "not_kept"]
# A kept item that is missed was evicted or has expired. `not_kept` is by design, as for an image on a card.
CAUSES = ("new", "evicted", "expired", "no_room", "shared_memory_full", "not_kept")

_MOST = 1 << 15


@dataclass
class _Fate:
    outcome: Outcome
    size: int
    used_at: float


class Fates:
    def __init__(self, lifetime: float) -> None:
        self._lifetime, self._lock = lifetime, threading.Lock()
        self._known: cachetools.LRUCache[str, _Fate] = cachetools.LRUCache(_MOST)
        # The sizes of the distinct items that came again when the budget had not held them. What has not
        # been asked for within its lifetime would be gone from any cache.
        self._lost: cachetools.TTLCache[str, int] = cachetools.TTLCache(math.inf, lifetime, getsizeof=int)

    @property
    def lost_bytes(self) -> int:
        with self._lock:
            return int(self._lost.currsize)  # which first drops what has expired

    def note(self, key: str, outcome: Outcome, size: int) -> None:
        with self._lock:
            self._known[key] = _Fate(outcome, size, time.monotonic())
        self.use([key])

    def use(self, keys: Collection[str]) -> None:
        with self._lock:
            for key in keys:
                if fate := self._known.get(key):
                    fate.used_at = time.monotonic()
                if size := self._lost.get(key):
                    self._lost[key] = size

    def cause_of_a_miss(self, key: str, is_squeezed: bool) -> str:
        with self._lock:
            fate = self._known.get(key)
            if fate is None:
                return "new"
            if time.monotonic() - fate.used_at >= self._lifetime:
                return "expired"
            if fate.outcome == "kept" and is_squeezed:
                return "shared_memory_full"
            if fate.outcome in ("kept", "no_room"):
                self._lost[key] = fate.size
            return "evicted" if fate.outcome == "kept" else fate.outcome
