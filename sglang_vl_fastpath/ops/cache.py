"""The one cache of this process. It holds geometry, and never anything computed from weights."""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import cachetools
import numpy as np

LIMIT_BYTES = 64 << 20
_ENTRY_BYTES = 1024  # Python's own objects, so that tiny entries are bounded too

_Function = TypeVar("_Function", bound=Callable[..., Any])


class GeometryCache:
    """Least recently used entries leave first. Arrays in it are read-only."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._entries: cachetools.LRUCache[Hashable, tuple[Any, int]]  # each value, with its size
        self._entries = cachetools.LRUCache(self.limit_bytes, lambda entry: entry[1])

    @property
    def used_bytes(self) -> int:
        return int(self._entries.currsize)

    def __call__(self, function: _Function) -> _Function:
        """Cache a function of hashable arguments that returns an array, or a tuple with arrays."""

        @functools.wraps(function)
        def cached(*args: Hashable) -> Any:
            key = (function, args)
            with self._lock:
                if entry := self._entries.get(key):
                    return entry[0]
            return self._store(key, function(*args))

        return cast(_Function, cached)

    def _store(self, key: Hashable, value: Any) -> Any:
        size = _ENTRY_BYTES
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, np.ndarray):
                part.flags.writeable = False
                size += part.nbytes
        with self._lock:
            # One huge shape must not push out all the usual ones.
            if size <= self.limit_bytes // 4:
                self._entries[key] = (value, size)
        return value


geometry_cache = GeometryCache(LIMIT_BYTES)
os.register_at_fork(after_in_child=geometry_cache.clear)  # another thread may have held the lock
