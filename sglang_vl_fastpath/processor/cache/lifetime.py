"""Opens a processor's media cache, erases what has expired, and keeps its gauges up to date."""

import shutil
import sys
import threading
import time
import weakref

from sglang_vl_fastpath.common import cache_limits
from sglang_vl_fastpath.common.memory import memory_limit
from sglang_vl_fastpath.processor import metrics
from sglang_vl_fastpath.processor.cache.cache import MediaCache
from sglang_vl_fastpath.processor.cache.reaper import SHM
from sglang_vl_fastpath.processor.cache.store import Store
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.switches import Switch
from sglang_vl_fastpath.telemetry import metrics as telemetry

_SHORTEST_PAUSE = 0.5  # seconds between two rounds of expiry
_LONGEST_PAUSE = 60

caches: "weakref.WeakSet[MediaCache]" = weakref.WeakSet()  # those that are open in this process


def open_cache(patch: Switch, shares: int = 1) -> MediaCache | None:
    """Returns a new cache, or disables the patch.

    `shares` processes divide the budget, and share no items.
    """
    if reason := _why_no_cache():
        patch.disable(reason, fatal=True)
        return None
    workers = upstream.load(upstream.Context).get_serving().tokenizer_worker_num
    try:
        budget = cache_limits.media_budget(shutil.disk_usage(SHM).total, memory_limit())
        cache = MediaCache(Store(budget // shares, workers), cache_limits.lifetime())
    except OSError as error:
        patch.disable(f"{SHM} cannot be written to ({error.strerror})", fatal=True)
        return None
    caches.add(cache)
    threading.Thread(target=_expire, args=[weakref.ref(cache)], name="fastpath-expiry", daemon=True).start()
    return cache


def close(cache: MediaCache) -> None:
    caches.discard(cache)
    cache.store.close()


def report(cache: MediaCache) -> None:
    """Brings the cache's gauges up to date."""
    if telemetry.is_started:
        metrics.CACHE_BYTES.set(cache.store.size)
        metrics.CACHE_BUDGET.set(cache.store.budget)
        metrics.CACHE_LOST_BYTES.set(cache.miss_reasons.lost_bytes)
        metrics.CACHE_EVICTIONS.add(cache.store.take_evictions())


def _why_no_cache() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if upstream.load(upstream.Environment).envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
        return "SGLANG_MM_SKIP_COMPUTE_HASH asks that no media be recognised"
    return None


def _expire(reference: "weakref.ref[MediaCache]") -> None:
    """Erases each item when it is due. Runs in a thread for as long as the cache is open."""
    while (cache := reference()) is not None and cache in caches:
        pause = cache.store.expire(cache.lifetime)
        report(cache)
        del cache  # this thread must not keep it alive while it sleeps
        time.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
