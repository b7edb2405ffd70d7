"""The scheduler's metrics, beside those of every patch in `telemetry/metrics.py`."""

from sglang_vl_fastpath.telemetry.metrics import Metric

KINDS = ("image", "video")

PASSES = Metric("Counter", "tower_passes", "Items that went through the tower, summed over ranks.", "kind")
PATCHES_ENCODED = Metric("Counter", "patches_encoded", "Image patches encoded, summed over ranks.", "kind")
PATCHES_AGAIN = Metric(
    "Counter", "patches_encoded_again", "Those of an item that was encoded lately.", "kind"
)
EMBEDDING_HITS = Metric("Counter", "embedding_hits", "Tower passes that a kept embedding spared.", "kind")
EMBEDDING_BYTES = Metric(
    "Gauge", "embedding_bytes", "Bytes of the kept embeddings.", multiprocess_mode="livesum"
)
EMBEDDING_BUDGET = Metric(
    "Gauge", "embedding_budget_bytes", "The budget of the kept embeddings.", multiprocess_mode="livesum"
)
EMBEDDING_CACHE = Metric(
    "Gauge", "embedding_cache_bytes", "The size of SGLang's embedding cache.", multiprocess_mode="livemax"
)
PASSES_SAVED = Metric("Counter", "tower_passes_saved", "Tower passes that were spared, summed over ranks.")
