"""The metrics that the adapters keep, beside those of every patch in `patcher/metrics.py`."""

from sglang_vl_fastpath.patcher.metrics import Metric

CACHE_HITS = Metric("Counter", "cache_hits", "Images and videos that the media cache had.")
CACHE_MISSES = Metric("Counter", "cache_misses", "Images and videos that had to be prepared.")
CACHE_EVICTIONS = Metric("Counter", "cache_evictions", "Items that left the media cache to make room.")
CACHE_BYTES = Metric("Gauge", "cache_bytes", "Bytes in the media cache.", multiprocess_mode="livesum")
PASSES_SAVED = Metric("Counter", "tower_passes_saved", "Tower passes that were spared, summed over ranks.")
ADMISSION_WAIT = Metric(
    "Histogram",
    "video_admission_wait_seconds",
    "How long a request's videos waited for room to be decoded.",
    buckets=(0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100),
)
