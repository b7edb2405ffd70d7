"""A worker's cache, and one request's dealings with it."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from sglang_vl_fastpath.processor import figures
from sglang_vl_fastpath.processor.cache.entries import Entry
from sglang_vl_fastpath.processor.cache.fates import Fates, Outcome
from sglang_vl_fastpath.processor.cache.sources import key_of
from sglang_vl_fastpath.processor.cache.store import Store

_MEMORY = 64  # requests, for which one with a known item shows that this traffic's media returns
_MOST_WAITS = 2  # then a request prepares the media itself: each of those before it may have failed slowly


@dataclass
class Flight:
    """The new media that one request is preparing. Others may wait for it."""

    keys: frozenset[str]
    made: dict[str, Entry] = field(default_factory=dict)
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    followers: int = 0


class Cache:
    def __init__(self, store: Store, lifetime: float) -> None:
        self.store, self.lifetime = store, lifetime
        self.hits = self.misses = 0
        self.in_flight: dict[str, Flight] = {}  # only the event loop uses it
        self._epoch, self._fates = store.epoch(), Fates(lifetime)
        self.requests_since_a_return = _MEMORY

    @property
    def media_returns(self) -> bool:
        return self.requests_since_a_return < _MEMORY

    @property
    def fates(self) -> Fates:
        """Since the last flush, whichever worker took that."""
        if self._epoch != (epoch := self.store.epoch()):
            self._epoch, self._fates = epoch, Fates(self.lifetime)
        return self._fates

    def clear(self) -> None:
        self.store.clear()


class Visit:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._epoch, self._fates = cache.store.epoch(), cache.fates
        self._flight: Flight | None = None
        self._causes: dict[str, str] = {}  # of each miss
        self._has_hits = False

    @property
    def has_a_known_item(self) -> bool:
        is_awaited = bool(self._flight and self._flight.followers)
        return self._has_hits or is_awaited or any(cause != "new" for cause in self._causes.values())

    async def look_up(self, keys: Sequence[str]) -> dict[str, Entry]:
        """What is known, by the key of each part. This request is then to prepare the rest."""
        found = self._read(keys)
        missing = [key for key in dict.fromkeys(keys) if key not in found]
        self._fates.use(found)
        # It leads nothing while it waits, so two requests cannot wait for each other.
        for _ in range(_MOST_WAITS):
            if flights := self._worth_waiting_for(missing):
                for flight in flights:
                    flight.followers += 1
                await asyncio.wait([flight.ended for flight in flights])
                found |= {key: entry for flight in flights for key, entry in flight.made.items()}
                found |= self._read([key for key in missing if key not in found])
                missing = [key for key in missing if key not in found]
        self._has_hits = bool(found)
        self._causes = {
            key: self._fates.cause_of_a_miss(key, self.cache.store.is_squeezed) for key in missing
        }
        if missing:
            self._flight = Flight(frozenset(missing))
            self.cache.in_flight.update(dict.fromkeys(missing, self._flight))
        return found

    def whole(self, keys: Sequence[str]) -> Entry | None:
        """The item that has just these parts, if it has been kept."""
        return next(iter(self._read([key_of("item", keys)]).values()), None)

    def count(self, hits: int, misses: Collection[str]) -> None:
        """Once the request's media is ready, since one that fails has neither."""
        self.cache.requests_since_a_return = (
            0 if self.has_a_known_item else self.cache.requests_since_a_return + 1
        )
        self.cache.hits += hits
        self.cache.misses += len(misses)
        figures.CACHE_HITS.add(hits)
        figures.CACHE_MISSES.add(len(misses))
        for cause in map(self._causes.__getitem__, misses):
            figures.CACHE_MISSES_BY_CAUSE.add(1, cause)
            figures.CACHE_REPEATED_MISSES.add(cause != "new")

    def is_worth_a_download(self, entry: Entry) -> bool:
        """A copy from the card takes time. For a video that is little beside its decoding."""
        fits = entry.feature.nbytes <= self.cache.store.budget
        return fits and (entry.parts[0].kind == "video" or self.has_a_known_item)

    def pass_over(self, entry: Entry, outcome: Outcome = "not_kept") -> None:
        for part in entry.parts:
            self._fates.note(part.key, outcome, entry.rows_of(part.key).nbytes)

    def keep(self, entry: Entry) -> Entry:
        """Store a whole item, and return it as it is to be sent. Runs in any thread, and raises OSError."""
        store, is_proven = self.cache.store, self._came_before(entry)
        if not store.fits_the_budget(entry.feature.nbytes, is_proven):
            self.pass_over(entry, "no_room")
            return entry
        names, note = [key_of("item", entry.keys), *entry.keys], (entry.parts, entry.identity)
        self.pass_over(entry, "shared_memory_full")
        kept = store.put(names, entry.feature.cpu(), note, self._epoch, is_proven)
        if kept is None:
            return entry
        self.pass_over(entry, "kept")
        return replace(entry, feature=kept)

    def _came_before(self, entry: Entry) -> bool:
        return all(self._causes.get(key) != "new" for key in entry.keys)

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
