"""The processor's metrics, beside those of every patch in `telemetry/metrics.py`."""

from collections.abc import Mapping

from sglang_vl_fastpath.common.media import KINDS, Kind
from sglang_vl_fastpath.processor.cache.miss_reasons import REASONS
from sglang_vl_fastpath.telemetry.metrics import FAST_CALLS, Metric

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


def start_series() -> None:
    """Makes each labelled series appear before its first request."""
    for kind in KINDS:
        PREPARE_SECONDS.add(0, kind)
        SAVED_SECONDS.add(0, kind)
    for reason in REASONS:
        CACHE_MISSES_BY_CAUSE.add(0, reason)


def count_savings(saved_seconds: Mapping[Kind, float]) -> None:
    """Counts what one request's hits in the media cache had cost to prepare."""
    if saved_seconds:
        FAST_CALLS.add(1, "media_cache")
    for kind, seconds in saved_seconds.items():
        SAVED_SECONDS.add(seconds, kind)
