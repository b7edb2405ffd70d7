"""Makes a processor's cache, erases what has expired or is flushed, and removes it with the server."""

import asyncio
import os
import shutil
import sys
import threading
import time
import weakref

from sglang_vl_fastpath.common import cache_limits
from sglang_vl_fastpath.common.memory import memory_limit
from sglang_vl_fastpath.patcher import metrics
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import figures, upstream
from sglang_vl_fastpath.processor.cache import folders
from sglang_vl_fastpath.processor.cache.store import Store
from sglang_vl_fastpath.processor.cache.visit import Cache
from sglang_vl_fastpath.processor.shared_memory import SHM

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60  # seconds

caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()


def open_a_cache(patch: AppliedPatch, shares: int = 1) -> Cache | None:
    """`shares` is the number of the server's processes that each have a cache to themselves."""
    if reason := _uncovered():
        patch.warn(reason)
        return None
    workers = load(upstream.Context).get_serving().tokenizer_worker_num
    try:
        budget = cache_limits.media_budget(shutil.disk_usage(SHM).total, memory_limit())
        cache = Cache(Store(budget // shares, workers), cache_limits.lifetime())
    except OSError as error:
        patch.warn(f"{SHM} cannot be written to ({error.strerror})")
        return None
    caches.add(cache)
    threading.Thread(target=_expire, args=[weakref.ref(cache)], name="fastpath-expiry", daemon=True).start()
    return cache


def close(cache: Cache) -> None:
    caches.discard(cache)
    cache.store.close()


def _uncovered() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if load(upstream.Environment).envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
        return "SGLANG_MM_SKIP_COMPUTE_HASH asks that no media be recognised"
    return None


async def flush(site: Site, self: upstream.Flushing, *args: object, **kwargs: object) -> object:
    """Whatever the scheduler answers. A weight update leaves the cache, whose pixels stay valid."""
    await _erase(self.mm_processor)
    try:
        return await site.original(self, *args, **kwargs)
    finally:
        await _erase(self.mm_processor)  # the scheduler may have waited for requests that brought more


async def _erase(processor: object) -> None:
    sglangs = getattr(processor, "mm_preprocess_cache", None)
    if sglangs is not None:
        sglangs.clear()
    for cache in list(caches):
        await asyncio.to_thread(cache.clear)  # giving back 4 GiB takes most of a second
        report(cache)


def _expire(reference: "weakref.ref[Cache]") -> None:
    """Runs in a thread for as long as the cache lasts."""
    while (cache := reference()) is not None and cache in caches:
        pause = cache.store.expire(cache.lifetime)
        report(cache)
        del cache
        time.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def report(cache: Cache) -> None:
    """Bring the gauges up to date."""
    if metrics.is_started:
        figures.CACHE_BYTES.set(cache.store.size)
        figures.CACHE_BUDGET.set(cache.store.budget)
        figures.CACHE_LOST_BYTES.set(cache.fates.lost_bytes)
        figures.CACHE_EVICTIONS.add(cache.store.take_evictions())


def kill_process_tree(site: Site, parent_pid: int | None, *args: object, **kwargs: object) -> object:
    """SGLang stops with SIGKILL, which leaves its workers, and often this process, no time to clean up."""
    if parent_pid in (None, os.getpid()):
        folders.remove_all_of_this_process()
    return site.original(parent_pid, *args, **kwargs)
