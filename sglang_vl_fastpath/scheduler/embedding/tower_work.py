"""Counts what goes through the tower, and how much of that it has seen before."""

from collections.abc import Hashable
from itertools import product
from typing import Any, cast

import cachetools
import torch

from sglang_vl_fastpath.common.item_marks import steps_in_its_list, whole_rows
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import metrics, upstream

_RECENT_ITEMS = 4096


class History:
    """The items that the tower has encoded lately."""

    def __init__(self, patches_a_row: int) -> None:
        self._patches_a_row = patches_a_row
        # The image patches of each item so far. A video's slices add up to it once.
        self.seen: cachetools.LRUCache[Hashable, int] = cachetools.LRUCache(_RECENT_ITEMS)

    def note_item(self, item: upstream.Item) -> None:
        kind = item.modality.name.lower()
        grid = item.model_specific_data.get(f"{kind}_grid_thw")
        rows = whole_rows(item)
        if rows > 0 and isinstance(grid, torch.Tensor) and grid.is_cpu:  # reading a grid on a GPU would sync
            self.note(kind, item.hash, rows, int(grid.prod(-1).sum()), steps_in_its_list(item))

    def note(self, kind: str, key: Hashable, rows: int, patches: int, items_a_pass: int = 1) -> None:
        """Counts `patches` image patches that are encoded now, of an item that has `rows` rows in all."""
        all_patches = rows * self._patches_a_row
        self.seen[key] = so_far = self.seen.get(key, 0) + patches
        metrics.PASSES.add(patches / all_patches / items_a_pass, kind)
        metrics.PATCHES_ENCODED.add(patches, kind)
        metrics.PATCHES_AGAIN.add(max(min(patches, so_far - all_patches), 0), kind)


_history: History | None = None


def start_counting(model_config: Any) -> None:
    """Starts the counters, in a scheduler of one of our models that has metrics."""
    global _history
    flags = cast(upstream.CacheSize, load(upstream.Environment).envs)
    metrics.EMBEDDING_CACHE.set(flags.SGLANG_VLM_CACHE_SIZE_MB.get() << 20)
    counters = (metrics.PASSES, metrics.PATCHES_ENCODED, metrics.PATCHES_AGAIN, metrics.EMBEDDING_HITS)
    for counter, kind in product(counters, metrics.KINDS):
        counter.add(0, kind)
    _history = History(model_config.hf_config.vision_config.spatial_merge_size**2)


def count_moved_items(site: Site, items: list[upstream.Item], *args: object, **kwargs: object) -> object:
    """Counts the items that SGLang moves to the device, which it does just before each call of the tower."""
    if _history:
        for item in items:
            _history.note_item(item)
    return site.original(items, *args, **kwargs)


def reset() -> None:
    """Forgets what was encoded. After a flush, or with new weights, no cache could have spared the work."""
    if _history:
        _history.seen.clear()
