"""Decides which of a worker's entries goes next. Those that have come again outlast those that came once."""

import heapq
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cachetools

from sglang_vl_fastpath.common.cache_limits import PROVEN_SHARE


class EntryFiles(NamedTuple):
    paths: list[Path]  # the segment, its note, and the note's names
    size: int


def _queue() -> "cachetools.LRUCache[str, EntryFiles]":
    return cachetools.LRUCache(math.inf, lambda files: files.size)


class EvictionQueue:
    """The entries, by the names of their segments.

    The caller removes the `evicted` files outside its lock.
    """

    def __init__(self, budget: int, was_hit_elsewhere: Callable[[EntryFiles], bool]) -> None:
        self._budget = budget
        self._was_hit_elsewhere = was_hit_elsewhere
        self._fresh = _queue()  # the entries that have come once
        self._proven = _queue()  # the entries that have come again
        self._uses: list[tuple[float, str]] = []  # a heap, in which entries that have gone may linger
        self.evicted: list[EntryFiles] = []

    def __contains__(self, segment: str) -> bool:
        return segment in self._fresh or segment in self._proven

    @property
    def size(self) -> int:
        return int(self._fresh.currsize + self._proven.currsize)

    def oldest(self) -> tuple[float, str, EntryFiles] | None:
        """Returns the entry whose last known use is the earliest, with that time.

        The order stays as it is.
        """
        while self._uses:
            used_at, segment = self._uses[0]
            for queue in (self._fresh, self._proven):
                if segment in queue:
                    return used_at, segment, cachetools.Cache.__getitem__(queue, segment)
            heapq.heappop(self._uses)
        return None

    def postpone(self, segment: str, used_at: float) -> None:
        """Notes that the oldest entry has had a later use."""
        if self._uses and self._uses[0][1] == segment:
            heapq.heapreplace(self._uses, (used_at, segment))

    def room(self, is_proven: bool) -> int:
        """Returns the size of the largest entry that may be added.

        A new entry never pushes out a proven one.
        """
        return self._budget - (0 if is_proven else int(self._proven.currsize))

    def add(self, segment: str, files: EntryFiles, is_proven: bool) -> None:
        while self.size + files.size > self._budget:
            self.evict()
        self._fresh[segment] = files
        if len(self._uses) > 2 * (len(self._fresh) + len(self._proven)):
            self._uses = sorted(use for use in self._uses if use[1] in self)
        heapq.heappush(self._uses, (time.time(), segment))
        if is_proven:
            self.hit(segment)

    def hit(self, segment: str) -> None:
        if files := self.forget(segment):
            self._prove(segment, files)

    def forget(self, segment: str) -> EntryFiles | None:
        return self._fresh.pop(segment, None) or self._proven.pop(segment, None)

    def evict(self) -> None:
        """Moves the next entry to `evicted`. An entry that another worker has used gets a second chance."""
        for chances in reversed(range(len(self._fresh) + len(self._proven) + 1)):
            segment, files = (self._fresh or self._proven).popitem()
            if not (chances and self._was_hit_elsewhere(files)):
                self.evicted.append(files)
                return
            self._prove(segment, files)

    def _prove(self, segment: str, files: EntryFiles) -> None:
        self._proven[segment] = files
        while self._proven.currsize > PROVEN_SHARE * self._budget and len(self._proven) > 1:
            self._fresh.update([self._proven.popitem()])
