"""The metrics that the adapters keep, beside those of every patch in `patcher/metrics.py`."""

import contextlib
from collections.abc import Iterator
from itertools import product

from sglang_vl_fastpath.media.job import Scoped
from sglang_vl_fastpath.media.tally import Tally
from sglang_vl_fastpath.patcher.metrics import FAST_CALLS, Metric
from sglang_vl_fastpath.patcher.sites import Site

KINDS = ("image", "video")
CACHE_SIZES_MB = tuple(16 << step for step in range(13))

CACHE_HITS = Metric("Counter", "cache_hits", "Images and videos that the media cache had.")
CACHE_MISSES = Metric("Counter", "cache_misses", "Images and videos that had to be prepared.")
CACHE_REPEATED_MISSES = Metric(
    "Counter", "cache_repeated_misses", "Misses of an item that was prepared lately."
)
CACHE_EVICTIONS = Metric("Counter", "cache_evictions", "Items that left the media cache to make room.")
CACHE_BYTES = Metric("Gauge", "cache_bytes", "Bytes in the media cache.", multiprocess_mode="livesum")
CACHE_BUDGET = Metric("Gauge", "cache_budget_bytes", "The media cache's budget.", multiprocess_mode="livesum")
PREPARE_SECONDS = Metric("Counter", "prepare_seconds", "Time spent decoding and resizing.", "kind")
SAVED_SECONDS = Metric("Counter", "saved_seconds", "What the media cache's hits had cost to prepare.", "kind")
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
ADMISSION_WAIT = Metric(
    "Histogram",
    "video_admission_wait_seconds",
    "How long a request's videos waited for room to be decoded.",
    buckets=(0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100),
)


def start_preparing() -> None:
    """So that each series is there before its first request."""
    for counter, kind in product((PREPARE_SECONDS, SAVED_SECONDS), KINDS):
        counter.add(0, kind)


_TALLIES = Scoped[list[Tally] | None]("fastpath_tallies", None)  # of a request that SGLang may still refuse


@contextlib.contextmanager
def counted() -> Iterator[Tally]:
    """Around the preparation of a request's media. One that is refused has saved nothing."""
    tally = Tally()
    try:
        yield tally
    finally:
        for kind, seconds in list(tally.spent.items()):  # a cancelled request's threads may still add to it
            PREPARE_SECONDS.add(seconds, kind)
    _count_savings(tally) if (waiting := _TALLIES.get()) is None else waiting.append(tally)


async def validated(site: Site, *args: object, **kwargs: object) -> object:
    """SGLang checks a prompt's length only once its media is prepared."""
    tallies: list[Tally] = []
    with _TALLIES.holding(tallies):
        request = await site.original(*args, **kwargs)
    for tally in tallies:
        _count_savings(tally)
    return request


def _count_savings(tally: Tally) -> None:
    if tally.saved:
        FAST_CALLS.add(1, "media_cache")
    for kind, seconds in tally.saved.items():
        SAVED_SECONDS.add(seconds, kind)
