"""Makes a processor's cache, empties it on `/flush_cache`, and removes it with the server."""

import asyncio
import os
import shutil
import sys
import weakref

from sglang_vl_fastpath.patcher import metrics
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import figures, upstream
from sglang_vl_fastpath.processor.cache import folders
from sglang_vl_fastpath.processor.cache.budget import budget
from sglang_vl_fastpath.processor.cache.store import Store
from sglang_vl_fastpath.processor.cache.visit import Cache
from sglang_vl_fastpath.processor.memory import memory_limit
from sglang_vl_fastpath.processor.shared_memory import SHM

caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()


def open_a_cache(patch: AppliedPatch, shares: int = 1) -> Cache | None:
    """`shares` is the number of the server's processes that each have a cache to themselves."""
    if reason := _uncovered():
        patch.warn(reason)
        return None
    workers = load(upstream.Context).get_serving().tokenizer_worker_num
    try:
        cache = Cache(Store(budget(shutil.disk_usage(SHM).total, memory_limit()) // shares, workers))
    except OSError as error:
        patch.warn(f"{SHM} cannot be written to ({error.strerror})")
        return None
    caches.add(cache)
    return cache


def close(cache: Cache) -> None:
    caches.discard(cache)
    cache.store.close()


def _uncovered() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if load(upstream.Context).get_mm().mm_feature_transport == "cuda_vmm":
        return "features travel through cuda_vmm. Choose another --mm-feature-transport to use it"
    if load(upstream.Environment).envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
        return "SGLANG_MM_SKIP_COMPUTE_HASH asks that no media be recognised"
    return None


async def flush(site: Site, self: upstream.Flushing, *args: object, **kwargs: object) -> object:
    """A weight update empties SGLang's own media cache too. Ours stays: pixels do not depend on weights."""
    result = await site.original(self, *args, **kwargs)
    for cache in list(caches) if result.success else ():
        await asyncio.to_thread(cache.clear)  # giving back 4 GiB takes most of a second
        report(cache)
    return result


def report(cache: Cache) -> None:
    """Bring the metrics up to date. Only the event loop calls this."""
    if metrics.is_started:
        counts = cache.hits, cache.misses, cache.repeated_misses, cache.store.evictions
        counters = (
            figures.CACHE_HITS,
            figures.CACHE_MISSES,
            figures.CACHE_REPEATED_MISSES,
            figures.CACHE_EVICTIONS,
        )
        for counter, now, before in zip(counters, counts, cache.reported):
            counter.add(now - before)
        cache.reported = counts
        figures.CACHE_BYTES.set(cache.store.size)
        figures.CACHE_BUDGET.set(cache.store.budget)


def kill_process_tree(site: Site, parent_pid: int | None, *args: object, **kwargs: object) -> object:
    """SGLang stops with SIGKILL, which leaves its workers, and often this process, no time to clean up."""
    if parent_pid in (None, os.getpid()):
        folders.remove_all_of_this_process()
    return site.original(parent_pid, *args, **kwargs)
