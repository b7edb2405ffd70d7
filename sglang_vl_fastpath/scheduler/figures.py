"""The scheduler's metrics, beside those of every patch in `patcher/metrics.py`."""

from sglang_vl_fastpath.patcher.metrics import Metric

KINDS = ("image", "video")
CACHE_SIZES_MB = tuple(16 << step for step in range(13))

PASSES = Metric("Counter", "tower_passes", "Items that went through the tower, summed over ranks.", "kind")
PATCHES_ENCODED = Metric("Counter", "patches_encoded", "Image patches encoded, summed over ranks.", "kind")
PATCHES_AGAIN = Metric(
    "Counter", "patches_encoded_again", "Those of an item that was encoded lately.", "kind"
)
PATCHES_BY_REACH = Metric(
    "Counter", "patches_reachable", "The same, by the least embedding cache that spares them.", "cache_mb"
)
EMBEDDING_CACHE = Metric(
    "Gauge", "embedding_cache_bytes", "The size of SGLang's embedding cache.", multiprocess_mode="livemax"
)
PASSES_SAVED = Metric("Counter", "tower_passes_saved", "Tower passes that were spared, summed over ranks.")
