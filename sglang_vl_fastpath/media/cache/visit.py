"""A worker's cache, and one request's dealings with it."""

import asyncio
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import cachetools

from sglang_vl_fastpath.media.cache.entries import Entry, Part
from sglang_vl_fastpath.media.cache.sources import key_of
from sglang_vl_fastpath.media.cache.store import Store
from sglang_vl_fastpath.media.tally import Tally

_MOST_SIGHTINGS = 1 << 15
_LITTLE_TEXT = 2000  # characters, which take a few milliseconds to tokenise
_MOST_WAITS = 2  # then a request prepares the media itself: each of those before it may have failed slowly


class Flight(NamedTuple):
    """The new media that one request is preparing. Others may wait for it."""

    keys: frozenset[str]
    text_length: int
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
    """`scope` is all that shapes every item of the request, and all that keeps clients apart."""

    def __init__(self, cache: Cache, scope: object, text_length: int, tally: Tally | None = None) -> None:
        self.cache, self.text_length, self._tally = cache, text_length, tally or Tally()
        self._kinds: dict[str, str] = {}  # by key
        self._new: set[str] = set()
        self.found: dict[str, Entry] = {}  # by the key of each part
        self._scope = key_of("scope", scope)
        self._epoch = cache.store.epoch()
        self._flight: Flight | None = None

    def key(self, digest: str | None, kind: str, *shaping: object) -> str:
        self._kinds[key := key_of(digest, self._scope, kind, *shaping)] = kind
        return key

    async def look_up(self, keys: Sequence[str]) -> list[str]:
        """Fill `found`, and return the keys that this request must prepare."""
        self.close()  # SGLang may start a request again by another way
        missing = self._read(keys)
        self.cache.sight(missing)
        # It leads nothing while it waits, so two requests cannot wait for each other.
        for _ in range(_MOST_WAITS):
            if flights := self._worth_waiting_for(missing):
                await asyncio.wait([flight.ended for flight in flights])
                self.found |= {key: entry for flight in flights for key, entry in flight.made.items()}
                missing = self._read(missing)
        if missing:
            self._flight = Flight(frozenset(missing), self.text_length, {}, asyncio.Future())
            self.cache.in_flight.update(dict.fromkeys(missing, self._flight))
        self._count(keys, missing)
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
        entry = replace(entry, parts=tuple(map(self._with_its_cost, entry.parts)))
        names = [key_of("item", entry.keys), *entry.keys]
        is_proven = self.cache.was_seen_before(entry.keys)  # although it was evicted before it came again
        kept = self.cache.store.put(
            names, entry.feature, (entry.parts, entry.identity), self._epoch, is_proven
        )
        return entry if kept is None else replace(entry, feature=kept)

    def share(self, entry: Entry) -> None:
        """Hand it to the requests that wait, even if there was no room to keep it."""
        if self._flight:
            self._flight.made.update(dict.fromkeys(self._flight.keys.intersection(entry.keys), entry))

    def close(self) -> None:
        flight, self._flight = self._flight, None
        if flight:
            for key in flight.keys:
                if self.cache.in_flight.get(key) is flight:
                    del self.cache.in_flight[key]
            flight.ended.set_result(None)

    def _count(self, keys: Sequence[str], missing: Sequence[str]) -> None:
        self._new = set(missing)
        vars(self).pop("_new_rows", None)
        self.cache.misses += len(missing)
        self.cache.repeated_misses += sum(self.cache.was_seen_before([key]) for key in missing)
        self.cache.hits += len(keys) - len(missing)
        for key in (key for key in keys if key not in self._new):
            self._tally.saved[self._kinds[key]] += self.found[key].part(key).seconds

    def _with_its_cost(self, part: Part) -> Part:
        """New items of a kind are prepared together, and share that time by their size."""
        if part.key not in self._new:
            return part
        kind = self._kinds[part.key]
        return part._replace(seconds=self._tally.spent[kind] * part.rows / max(self._new_rows[kind], 1))

    @cached_property
    def _new_rows(self) -> Counter[str]:
        rows: Counter[str] = Counter()
        for key in self._new & self.found.keys():
            rows[self._kinds[key]] += self.found[key].part(key).rows
        return rows

    def _worth_waiting_for(self, missing: Sequence[str]) -> list[Flight]:
        """Those with no work that this request would not have itself, so that waiting is never slower."""
        needed = frozenset(missing)
        flights = {id(flight): flight for key in missing if (flight := self.cache.in_flight.get(key))}
        longest = self.text_length + _LITTLE_TEXT
        return [one for one in flights.values() if one.keys <= needed and one.text_length <= longest]

    def _read(self, keys: Sequence[str]) -> list[str]:
        stored = self.cache.store.get([key for key in keys if key not in self.found])
        entries = {id(tensor): Entry(tensor, *note) for tensor, note in stored.values()}
        self.found |= {key: entries[id(tensor)] for key, (tensor, _) in stored.items()}
        return [key for key in dict.fromkeys(keys) if key not in self.found]
