"""Splits a serial, GIL-free kernel over threads, within torch's thread count.

numba's own `parallel` would ignore SGLang's thread limits and kill a forked child.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

_BYTES_PER_THREAD = 1 << 20  # below this, waking a thread costs more than it saves
_CHUNKS_PER_THREAD = 4  # a thread that starts late leaves its share to the others


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fastpath-kernel")


_pool: ThreadPoolExecutor
_start_pool()
os.register_at_fork(after_in_child=_start_pool)


def split(work: Callable[[int, int], None], count: int, total_bytes: int) -> None:
    """Call `work(start, stop)` on ranges that cover `count` items. The caller takes its share."""
    threads = min(torch.get_num_threads(), count, total_bytes // _BYTES_PER_THREAD)
    if threads <= 1:
        work(0, count)
        return
    step = -(-count // (threads * _CHUNKS_PER_THREAD))
    starts = iter(range(0, count, step))

    def drain() -> None:
        for start in starts:
            work(start, min(start + step, count))

    locks, errors = [threading.Lock() for _ in range(threads - 1)], []

    def helper(busy: threading.Lock) -> None:
        with busy:
            try:
                drain()
            except Exception as error:
                errors.append(error)

    try:
        with contextlib.suppress(RuntimeError):  # no new threads: the interpreter is exiting, or at its limit
            for lock in locks:
                _pool.submit(helper, lock)
        drain()
    finally:
        _finish(starts, locks)
    if errors:
        raise errors[0]


def _finish(starts: Iterator[int], locks: list[threading.Lock]) -> None:
    """Helpers write to bare addresses, so even an interrupt must wait for them. A late one finds no work."""
    try:
        deque(starts, maxlen=0)
        for busy in locks:
            with busy:
                pass
    except BaseException:
        _finish(starts, locks)
        raise
