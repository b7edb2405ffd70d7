"""The processor's metrics, beside those of every patch in `patcher/metrics.py`."""

from collections.abc import Mapping
from itertools import product

from sglang_vl_fastpath.patcher.metrics import FAST_CALLS, Metric
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.cache.fates import CAUSES

Savings = Mapping[str, float]  # the seconds that a request's hits had cost to prepare, by their kind

CACHE_HITS = Metric("Counter", "cache_hits", "Images and videos that the media cache had.")
CACHE_MISSES = Metric("Counter", "cache_misses", "Images and videos that had to be prepared.")
CACHE_REPEATED_MISSES = Metric(
    "Counter", "cache_repeated_misses", "Misses of an item that was prepared lately."
)
CACHE_MISSES_BY_CAUSE = Metric(
    "Counter", "cache_misses_by_cause", "The misses, by why the item was not there.", "cause"
)
CACHE_LOST_BYTES = Metric(
    "Gauge",
    "cache_lost_bytes",
    "Bytes of the items that came again and had found no room.",
    multiprocess_mode="livesum",
)
CACHE_EVICTIONS = Metric("Counter", "cache_evictions", "Items that left the media cache to make room.")
CACHE_BYTES = Metric("Gauge", "cache_bytes", "Bytes in the media cache.", multiprocess_mode="livesum")
CACHE_BUDGET = Metric("Gauge", "cache_budget_bytes", "The media cache's budget.", multiprocess_mode="livesum")
PREPARE_SECONDS = Metric("Counter", "prepare_seconds", "Time spent decoding and resizing.", "kind")
SAVED_SECONDS = Metric("Counter", "saved_seconds", "What the media cache's hits had cost to prepare.", "kind")
ADMISSION_WAIT = Metric(
    "Histogram",
    "video_admission_wait_seconds",
    "How long a request's videos waited for room to be decoded.",
    buckets=(0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100),
)


def start_preparing() -> None:
    """So that each series is there before its first request."""
    for counter, kind in product((PREPARE_SECONDS, SAVED_SECONDS), ("image", "video")):
        counter.add(0, kind)
    for cause in CAUSES:
        CACHE_MISSES_BY_CAUSE.add(0, cause)


_undecided: dict[int, list[Savings]] = {}  # by the id of each request that SGLang may still refuse


def note_savings(request: object, savings: Savings) -> None:
    if id(request) in _undecided:
        _undecided[id(request)].append(savings)
    else:
        _count(savings)


async def validated(site: Site, self: object, obj: object, *args: object, **kwargs: object) -> object:
    """SGLang checks a prompt's length only once its media is prepared. A refused one has saved nothing."""
    noted = _undecided.setdefault(id(obj), [])
    try:
        result = await site.original(self, obj, *args, **kwargs)
    finally:
        _undecided.pop(id(obj), None)
    for savings in noted:
        _count(savings)
    return result


def _count(savings: Savings) -> None:
    if savings:
        FAST_CALLS.add(1, "media_cache")
    for kind, seconds in savings.items():
        SAVED_SECONDS.add(seconds, kind)
