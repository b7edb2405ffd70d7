"""Makes a processor's cache, empties it on `/flush_cache`, and removes it with the server."""

import asyncio
import os
import shutil
import sys
import weakref
from typing import cast

from sglang_vl_fastpath.media.cache import folders
from sglang_vl_fastpath.media.cache.budget import budget
from sglang_vl_fastpath.media.cache.store import Store
from sglang_vl_fastpath.media.cache.visit import Cache
from sglang_vl_fastpath.media.memory import memory_limit
from sglang_vl_fastpath.media.shared_memory import SHM
from sglang_vl_fastpath.patcher import metrics
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.reporting import figures

_CACHE = "fastpath_cache"  # on a processor, and so on the shallow copies that some adapters make of it
caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()


def cache_of(owner: object) -> Cache | None:
    return getattr(owner, _CACHE, None)


def give_a_cache(patch: AppliedPatch, owner: upstream.Placement, shares: int = 1) -> None:
    """`shares` is the number of the server's processes that each have a cache to themselves."""
    if reason := _uncovered(cast(upstream.Caching, owner)):
        patch.warn(reason)
        return
    workers = load(upstream.Context).get_serving().tokenizer_worker_num
    try:
        caches.add(
            cache := Cache(Store(budget(shutil.disk_usage(SHM).total, memory_limit()) // shares, workers))
        )
        setattr(owner, _CACHE, cache)
    except OSError as error:
        patch.warn(f"{SHM} cannot be written to ({error.strerror})")


def _uncovered(owner: upstream.Caching) -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if owner.precompute_hash_before_cpu_transfer:
        return "the processor hashes its features itself"
    if load(upstream.Context).get_mm().mm_feature_transport == "cuda_vmm":
        return "features travel through cuda_vmm. Choose another --mm-feature-transport to use it"
    if load(upstream.Environment).envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
        return "SGLANG_MM_SKIP_COMPUTE_HASH asks that no media be recognised"
    return None


async def flush(site: Site, self: upstream.Flushing, *args: object, **kwargs: object) -> object:
    """A weight update empties SGLang's own media cache too. Ours stays: pixels do not depend on weights."""
    result = await site.original(self, *args, **kwargs)
    if result.success and (cache := cache_of(self.mm_processor)):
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


def shutdown(site: Site, self: upstream.Caching) -> None:
    if cache := vars(self).pop(_CACHE, None):
        caches.discard(cache)
        cache.store.close()
    site.original(self)


def kill_process_tree(site: Site, parent_pid: int | None, *args: object, **kwargs: object) -> object:
    """SGLang stops with SIGKILL, which leaves its workers, and often this process, no time to clean up."""
    if parent_pid in (None, os.getpid()):
        folders.remove_all_of_this_process()
    return site.original(parent_pid, *args, **kwargs)
