"""One process's media cache, and one request's session with it."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from sglang_vl_fastpath.processor import metrics
from sglang_vl_fastpath.processor.cache.miss_reasons import MissReasons, Outcome
from sglang_vl_fastpath.processor.cache.store import Store
from sglang_vl_fastpath.processor.inputs.digests import key_of
from sglang_vl_fastpath.processor.types import PreparedItem

_RECENT_REQUESTS = 64  # if one of so many had a known item, then this traffic's media returns
_MOST_WAITS = 2  # after so many, a request prepares the media itself. Each before it may have failed slowly


@dataclass
class Flight:
    """The new items that one request is preparing. Other requests may wait for them."""

    keys: frozenset[str]
    prepared: dict[str, PreparedItem] = field(default_factory=dict)
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    followers: int = 0


class MediaCache:
    def __init__(self, store: Store, lifetime: float) -> None:
        self.store = store
        self.lifetime = lifetime
        self.hits = 0
        self.misses = 0
        self.in_flight: dict[str, Flight] = {}  # by an item's key. Only the event loop uses it
        self.requests_since_a_return = _RECENT_REQUESTS
        self._epoch = store.epoch()
        self._miss_reasons = MissReasons(lifetime)

    @property
    def media_returns(self) -> bool:
        """Whether a recent request had an item that was sent before."""
        return self.requests_since_a_return < _RECENT_REQUESTS

    @property
    def miss_reasons(self) -> MissReasons:
        """The record since the last flush, whichever of the server's processes took that flush."""
        epoch = self.store.epoch()
        if epoch != self._epoch:
            self._epoch = epoch
            self._miss_reasons = MissReasons(self.lifetime)
        return self._miss_reasons

    def clear(self) -> None:
        self.store.clear()


class CacheSession:
    """One request's use of the cache: `look_up`, then `keep` and `share` for what was missing,
    and `close`.
    """

    def __init__(self, cache: MediaCache) -> None:
        self._cache = cache
        self._epoch = cache.store.epoch()
        self._miss_reasons = cache.miss_reasons
        self._flight: Flight | None = None
        self._reasons: dict[str, str] = {}  # why each of this request's misses was one
        self._has_hits = False

    async def look_up(self, keys: Sequence[str]) -> dict[str, PreparedItem]:
        """Returns the items that are cached or that another request has just prepared.

        This request must prepare the others, and other requests may wait for it.
        """
        found = self._read(keys)
        self._miss_reasons.note_use(found)
        missing = [key for key in dict.fromkeys(keys) if key not in found]
        # A request starts its own flight only after waiting, so two requests cannot wait for each other.
        for _ in range(_MOST_WAITS):
            flights = self._flights_worth_waiting_for(missing)
            if not flights:
                break
            for flight in flights:
                flight.followers += 1
            await asyncio.wait([flight.ended for flight in flights])
            for flight in flights:
                found |= flight.prepared
            found |= self._read([key for key in missing if key not in found])
            missing = [key for key in missing if key not in found]

        self._has_hits = bool(found)
        is_short_of_shm = self._cache.store.is_short_of_shm
        self._reasons = {key: self._miss_reasons.explain(key, is_short_of_shm) for key in missing}
        if missing:
            self._flight = Flight(frozenset(missing))
            self._cache.in_flight.update(dict.fromkeys(missing, self._flight))
        return found

    def look_up_joined(self, keys: Sequence[str]) -> PreparedItem | None:
        """Returns the cached item that holds just these images or videos, or None."""
        name = _name_of_joined(keys)
        return self._read([name]).get(name)

    def fits_the_budget(self, item: PreparedItem) -> bool:
        return item.feature.nbytes <= self._cache.store.budget

    def is_worth_a_download(self, item: PreparedItem) -> bool:
        """Returns whether to copy an item from the GPU to keep it.

        For a video that is little beside decoding.
        """
        return self.fits_the_budget(item) and (item.contents[0].kind == "video" or self._has_a_known_item())

    def keep(self, item: PreparedItem) -> PreparedItem:
        """Stores the item, and returns it as it is to be sent. Runs in any thread, and raises OSError."""
        store = self._cache.store
        came_before = all(self._reasons.get(key) != "new" for key in item.keys)
        if not store.fits_the_budget(item.feature.nbytes, came_before):
            self.note_outcome(item, "no_room")
            return item
        self.note_outcome(item, "shared_memory_full")  # this stands if `put` fails
        names = [_name_of_joined(item.keys), *item.keys]
        kept = store.put(names, item.feature.cpu(), (item.contents, item.identity), self._epoch, came_before)
        if kept is None:
            return item
        self.note_outcome(item, "kept")
        return replace(item, feature=kept)

    def note_outcome(self, item: PreparedItem, outcome: Outcome) -> None:
        for key in item.keys:
            self._miss_reasons.note_outcome(key, outcome, item.feature_of(key).nbytes)

    def share(self, item: PreparedItem) -> None:
        """Hands the item to the requests that wait for it, even if there was no room to keep it."""
        if self._flight:
            self._flight.prepared.update(dict.fromkeys(self._flight.keys.intersection(item.keys), item))

    def count(self, hits: int, misses: Collection[str]) -> None:
        """Counts the request's hits and misses. A request that fails never gets here, and has neither."""
        cache = self._cache
        cache.requests_since_a_return = 0 if self._has_a_known_item() else cache.requests_since_a_return + 1
        cache.hits += hits
        cache.misses += len(misses)
        metrics.CACHE_HITS.add(hits)
        metrics.CACHE_MISSES.add(len(misses))
        for key in misses:
            metrics.CACHE_MISSES_BY_CAUSE.add(1, self._reasons[key])
            metrics.CACHE_REPEATED_MISSES.add(self._reasons[key] != "new")

    def close(self) -> None:
        """Ends this request's flight, whether or not its items were prepared."""
        flight = self._flight
        if flight is None:
            return
        for key in flight.keys:
            if self._cache.in_flight.get(key) is flight:
                del self._cache.in_flight[key]
        flight.ended.set_result(None)

    def _has_a_known_item(self) -> bool:
        is_awaited = self._flight is not None and self._flight.followers > 0
        return self._has_hits or is_awaited or any(reason != "new" for reason in self._reasons.values())

    def _flights_worth_waiting_for(self, missing: Sequence[str]) -> list[Flight]:
        """Returns the flights that have only items which this request needs too.

        Waiting is then never slower.
        """
        needed = frozenset(missing)
        in_flight = self._cache.in_flight
        flights = {id(in_flight[key]): in_flight[key] for key in missing if key in in_flight}
        return [flight for flight in flights.values() if flight.keys <= needed]

    def _read(self, names: Sequence[str]) -> dict[str, PreparedItem]:
        stored = self._cache.store.get(names)
        items = {id(tensor): PreparedItem(tensor, *note) for tensor, note in stored.values()}
        return {name: items[id(tensor)] for name, (tensor, _) in stored.items()}


def _name_of_joined(keys: Sequence[str]) -> str:
    return key_of("item", keys)
