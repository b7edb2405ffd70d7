"""The time that one request's media took to prepare, and the time that the cache spared it."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping


class Tally:
    """Seconds by the kind of media. Work is timed where it runs, so waiting for a thread does not count."""

    def __init__(self) -> None:
        self.spent: dict[str, float] = defaultdict(float)
        self.saved: dict[str, float] = defaultdict(float)  # it has a key for each kind with a hit
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def timing(self, shares: Mapping[str, float]) -> Iterator[None]:
        """Work on several kinds at once is divided by their `shares`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds, whole = time.perf_counter() - start, sum(shares.values())
            with self._lock:
                for kind in filter(shares.get, shares):
                    self.spent[kind] += seconds * shares[kind] / whole
