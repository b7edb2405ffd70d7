"""A worker's cache, and one request's dealings with it."""

import asyncio
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import cachetools

from sglang_vl_fastpath.processor.cache.entries import Entry
from sglang_vl_fastpath.processor.cache.sources import key_of
from sglang_vl_fastpath.processor.cache.store import Store

_MOST_SIGHTINGS = 1 << 15
_MOST_WAITS = 2  # then a request prepares the media itself: each of those before it may have failed slowly


class Flight(NamedTuple):
    """The new media that one request is preparing. Others may wait for it."""

    keys: frozenset[str]
    made: dict[str, Entry]
    ended: asyncio.Future[None]


class Cache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.hits = self.misses = self.repeated_misses = 0
        self.reported = (0, 0, 0, 0)  # those three and the evictions, as the metrics have them
        self.in_flight: dict[str, Flight] = {}  # only the event loop uses it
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
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._epoch = cache.store.epoch()
        self._flight: Flight | None = None

    async def look_up(self, keys: Sequence[str]) -> dict[str, Entry]:
        """What is known, by the key of each part. This request is then to prepare the rest."""
        found = self._read(keys)
        missing = [key for key in dict.fromkeys(keys) if key not in found]
        self.cache.sight(missing)
        # It leads nothing while it waits, so two requests cannot wait for each other.
        for _ in range(_MOST_WAITS):
            if flights := self._worth_waiting_for(missing):
                await asyncio.wait([flight.ended for flight in flights])
                found |= {key: entry for flight in flights for key, entry in flight.made.items()}
                found |= self._read([key for key in missing if key not in found])
                missing = [key for key in missing if key not in found]
        if missing:
            self._flight = Flight(frozenset(missing), {}, asyncio.Future())
            self.cache.in_flight.update(dict.fromkeys(missing, self._flight))
        return found

    def whole(self, keys: Sequence[str]) -> Entry | None:
        """The item that has just these parts, if it has been kept."""
        return next(iter(self._read([key_of("item", keys)]).values()), None)

    def count(self, hits: int, misses: Collection[str]) -> None:
        self.cache.hits += hits
        self.cache.misses += len(misses)
        self.cache.repeated_misses += sum(self.cache.was_seen_before([key]) for key in misses)

    def is_worth_a_download(self, entry: Entry) -> bool:
        """A copy from the card takes time, and pays only for media that does come again."""
        return entry.feature.nbytes <= self.cache.store.budget and self.cache.was_seen_before(entry.keys)

    def keep(self, entry: Entry) -> Entry:
        """Store a whole item, and return it as it is to be sent. Runs in any thread, and raises OSError."""
        names = [key_of("item", entry.keys), *entry.keys]
        is_proven = self.cache.was_seen_before(entry.keys)  # although it was evicted before it came again
        note = entry.parts, entry.identity
        kept = self.cache.store.put(names, entry.feature, note, self._epoch, is_proven)
        return entry if kept is None else replace(entry, feature=kept)

    def share(self, entry: Entry) -> None:
        """Hand it to the requests that wait, even if there was no room to keep it."""
        if self._flight:
            self._flight.made.update(dict.fromkeys(self._flight.keys.intersection(entry.keys), entry))

    def close(self) -> None:
        if flight := self._flight:
            for key in flight.keys:
                if self.cache.in_flight.get(key) is flight:
                    del self.cache.in_flight[key]
            flight.ended.set_result(None)

    def _worth_waiting_for(self, missing: Sequence[str]) -> list[Flight]:
        """Those with no work that this request would not have itself, so that waiting is never slower."""
        needed = frozenset(missing)
        flights = {id(flight): flight for key in missing if (flight := self.cache.in_flight.get(key))}
        return [one for one in flights.values() if one.keys <= needed]

    def _read(self, names: Sequence[str]) -> dict[str, Entry]:
        stored = self.cache.store.get(names)
        entries = {id(tensor): Entry(tensor, *note) for tensor, note in stored.values()}
        return {name: entries[id(tensor)] for name, (tensor, _) in stored.items()}
