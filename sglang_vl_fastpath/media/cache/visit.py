"""A worker's cache, and one request's dealings with it."""

import asyncio
import threading
from collections.abc import Collection, Sequence

import cachetools

from sglang_vl_fastpath.media.cache.entries import Entry
from sglang_vl_fastpath.media.cache.sources import key_of
from sglang_vl_fastpath.media.cache.store import Store

_MOST_SIGHTINGS = 1 << 15
_MOST_WAITS = 2  # then a request prepares the media itself: each of those before it may have failed slowly


class Cache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.hits = self.misses = 0
        self.reported = (0, 0, 0)  # the hits, misses and evictions that the metrics have
        self.in_flight: dict[str, asyncio.Future[Entry | None]] = {}  # only the event loop uses it
        self._sightings: cachetools.LRUCache[str, int] = cachetools.LRUCache(_MOST_SIGHTINGS)
        self._lock = threading.Lock()

    def sight(self, keys: Collection[str]) -> None:
        with self._lock:
            self._sightings.update({key: self._sightings.get(key, 0) + 1 for key in keys})

    def was_seen_before(self, keys: Collection[str]) -> bool:
        with self._lock:
            return all(self._sightings.get(key, 0) > 1 for key in keys)

    def clear(self) -> None:
        self.store.clear()
        with self._lock:
            self._sightings.clear()


class Visit:
    """`scope` is all that shapes every item of the request, and all that keeps clients apart."""

    def __init__(self, cache: Cache, scope: object) -> None:
        self.cache = cache
        self.found: dict[str, Entry] = {}  # by the key of each part
        self._scope = key_of("scope", scope)
        self._epoch = cache.store.epoch()
        self._leads: dict[str, asyncio.Future[Entry | None]] = {}

    def key(self, digest: str | None, *shaping: object) -> str:
        return key_of(digest, self._scope, *shaping)

    async def look_up(self, keys: Sequence[str], slow: Collection[str] = ()) -> list[str]:
        """Fill `found`, and return the keys that this request must prepare. Others then wait for those.

        If some of them are `slow`, nobody waits for the rest: an image is made sooner than a video.
        """
        missing = self._read(keys)
        self.cache.sight(missing)
        # It leads nothing while it waits, so two requests cannot wait for each other.
        for _ in range(_MOST_WAITS):
            if flights := {key: self.cache.in_flight[key] for key in missing if key in self.cache.in_flight}:
                await asyncio.wait(flights.values())
                self.found |= {key: entry for key, done in flights.items() if (entry := done.result())}
                missing = self._read(missing)
        for key in [key for key in missing if key in slow] or missing:
            if key not in self.cache.in_flight:
                self._leads[key] = self.cache.in_flight[key] = asyncio.get_running_loop().create_future()
        self.cache.misses += len(missing)
        self.cache.hits += len(keys) - len(missing)
        return missing

    def whole(self, keys: Sequence[str]) -> Entry | None:
        """The item that has just these parts, if it has been made before."""
        if (first := self.found[keys[0]]).keys == tuple(keys) and first.identity is not None:
            return first
        if any(self.found[key].identity is None for key in keys):  # a new part needs a place
            return None
        name = key_of("item", keys)
        return next((Entry(tensor, *note) for tensor, note in self.cache.store.get([name]).values()), None)

    def keep(self, entry: Entry) -> Entry:
        """Store a whole item, and return it as it is to be sent. Runs in any thread, and raises OSError."""
        names = [key_of("item", entry.keys), *entry.keys]
        kept = self.cache.store.put(names, entry.feature, entry[1:], self._epoch)
        return entry if kept is None else entry._replace(feature=kept)

    def share(self, entry: Entry) -> None:
        """Hand it to the requests that wait, even if there was no room to keep it."""
        for key in entry.keys:
            self._land(key, entry)

    def close(self) -> None:
        for key in list(self._leads):
            self._land(key, None)

    def _land(self, key: str, entry: Entry | None) -> None:
        if flight := self._leads.pop(key, None):
            del self.cache.in_flight[key]
            flight.set_result(entry)

    def _read(self, keys: Sequence[str]) -> list[str]:
        stored = self.cache.store.get([key for key in keys if key not in self.found])
        self.found |= {key: Entry(tensor, *note) for key, (tensor, note) in stored.items()}
        return [key for key in dict.fromkeys(keys) if key not in self.found]
