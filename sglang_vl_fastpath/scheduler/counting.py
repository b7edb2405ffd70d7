"""Counts what goes through the tower, and how much of that it has seen before."""

from collections.abc import Hashable
from itertools import product
from typing import Any, cast

import cachetools
import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import figures, upstream

_RECENT_ITEMS = 4096


class History:
    def __init__(self, patches_a_row: int) -> None:
        self._patches_a_row = patches_a_row
        # The image patches of each item so far. A video's slices add up to it once.
        self.seen: cachetools.LRUCache[Hashable, int] = cachetools.LRUCache(_RECENT_ITEMS)

    def note(self, kind: str, key: Hashable, rows: int, patches: int) -> None:
        """`rows` are the whole item's, and `patches` those that are encoded now."""
        whole = rows * self._patches_a_row
        self.seen[key] = so_far = self.seen.get(key, 0) + patches
        figures.PASSES.add(patches / whole, kind)
        figures.PATCHES_ENCODED.add(patches, kind)
        figures.PATCHES_AGAIN.add(max(min(patches, so_far - whole), 0), kind)


_history: History | None = None


def start(model_config: Any) -> None:
    """In a scheduler of one of our models, once it has metrics."""
    global _history
    flags = cast(upstream.CacheSize, load(upstream.Environment).envs)
    figures.EMBEDDING_CACHE.set(flags.SGLANG_VLM_CACHE_SIZE_MB.get() << 20)
    counters = (figures.PASSES, figures.PATCHES_ENCODED, figures.PATCHES_AGAIN, figures.EMBEDDING_HITS)
    for counter, kind in product(counters, figures.KINDS):
        counter.add(0, kind)
    _history = History(model_config.hf_config.vision_config.spatial_merge_size**2)


def moving(site: Site, items: list[upstream.Item], *args: object, **kwargs: object) -> object:
    """Each of SGLang's ways to encode moves its items just before it calls the tower, and so do slices."""
    for item in items if _history else ():
        kind = item.modality.name.lower()
        grid = item.model_specific_data.get(f"{kind}_grid_thw")
        rows = sum(last + 1 - first for first, last in item.offsets or ())
        if (
            _history and rows > 0 and isinstance(grid, torch.Tensor) and grid.is_cpu
        ):  # reading a GPU's would sync
            _history.note(kind, item.hash, rows, int(grid.prod(-1).sum()))
    return site.original(items, *args, **kwargs)


def forget() -> None:
    """No cache could have spared what is encoded again after a flush, or with new weights."""
    if _history:
        _history.seen.clear()
