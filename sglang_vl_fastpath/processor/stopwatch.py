"""Times work that runs in several threads at once, without the time that it waits for a core or a lock.

Each stretch of time is divided among the work that ran in it, and counts no more than the CPU time that the
process used in it. So the sum over all work never passes the time that it really took.
"""

import threading
import time

_lock = threading.Lock()
_running = 0
_share = 0.0  # the seconds that fell to work which had been running since this process started
_last = (0.0, 0.0)  # the wall clock and the CPU clock


def start() -> float:
    """Returns the mark that `stop` takes."""
    return _advance(1)


def stop(mark: float) -> float:
    """Returns the seconds that fell to the work since `start`."""
    return _advance(-1) - mark


def _advance(change: int) -> float:
    global _running, _share, _last
    with _lock:
        now = time.perf_counter(), time.process_time()
        if _running:
            _share += min(now[0] - _last[0], now[1] - _last[1]) / _running
        _last = now
        _running += change
        return _share
