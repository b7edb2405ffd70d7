"""Times work that runs in several threads at once, without the time that it waits for a core or a lock.

Each stretch of time is divided among the work that ran in it, and counts no more than the CPU time that the
process used in it. So the sum over all work never passes the time that it really took.
"""

import threading
import time
from typing import Self

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.metrics import PREPARE_SECONDS


class _SharedClock:
    """A clock that runs slower the more work there is."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._seconds = 0.0
        self._last_wall = 0.0
        self._last_cpu = 0.0

    def read(self, change_in_running: int) -> float:
        """Returns the clock's seconds, and notes that work has started or stopped."""
        with self._lock:
            wall = time.perf_counter()
            cpu = time.process_time()
            if self._running:
                self._seconds += min(wall - self._last_wall, cpu - self._last_cpu) / self._running
            self._last_wall = wall
            self._last_cpu = cpu
            self._running += change_in_running
            return self._seconds


_clock = _SharedClock()


class Stopwatch:
    """Times a `with` block, and adds its `seconds` to `prepare_seconds_total`."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self.seconds = 0.0

    def __enter__(self) -> Self:
        self._start = _clock.read(+1)
        return self

    def __exit__(self, *error: object) -> None:
        self.seconds = _clock.read(-1) - self._start
        PREPARE_SECONDS.add(self.seconds, self._kind)
