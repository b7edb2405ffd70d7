"""What became of the items that a worker has made lately, so that a miss can be counted by its real cause."""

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
    is_lost: bool = False  # whether it came again when the budget had not held it


class Fates:
    def __init__(self, lifetime: float) -> None:
        self._lifetime, self._lock = lifetime, threading.Lock()
        self._known: cachetools.LRUCache[str, _Fate] = cachetools.LRUCache(_MOST)
        self.lost_bytes = 0  # of the distinct items that a larger budget would have had

    def note(self, key: str, outcome: Outcome, size: int) -> None:
        with self._lock:
            was_lost = key in self._known and self._known[key].is_lost
            self._known[key] = _Fate(outcome, size, time.monotonic(), was_lost)

    def use(self, keys: Collection[str]) -> None:
        with self._lock:
            for fate in filter(None, map(self._known.get, keys)):
                fate.used_at = time.monotonic()

    def expire(self) -> None:
        """What has not been asked for within its lifetime would be gone from any cache."""
        with self._lock:
            fates = [cachetools.Cache.__getitem__(self._known, key) for key in self._known]
            oldest = time.monotonic() - self._lifetime
            self.lost_bytes = sum(fate.size for fate in fates if fate.is_lost and fate.used_at > oldest)

    def cause_of_a_miss(self, key: str, is_squeezed: bool) -> str:
        with self._lock:
            fate = self._known.get(key)
            if fate is None:
                return "new"
            if time.monotonic() - fate.used_at >= self._lifetime:
                return "expired"
            if fate.outcome == "kept" and is_squeezed:
                return "shared_memory_full"
            if fate.outcome in ("kept", "no_room") and not fate.is_lost:
                fate.is_lost, self.lost_bytes = True, self.lost_bytes + fate.size
            return "evicted" if fate.outcome == "kept" else fate.outcome
