"""Counts what goes through the tower, and which size of SGLang's embedding cache would have spared it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import figures, upstream

_RECENT_ITEMS = 4096


@dataclass
class _Seen:
    size: int  # of its embedding, in bytes
    patches: int = 0  # encoded so far. A video's slices add up to it once
    reach: int = 0  # the bytes that a cache needed to have it still, when it last came back


class History:
    """The items that the tower saw, in the order of an LRU cache that is large enough for all."""

    def __init__(self, patches_a_row: int, bytes_a_row: int) -> None:
        self._patches_a_row, self._bytes_a_row = patches_a_row, bytes_a_row
        self.seen: OrderedDict[Hashable, _Seen] = OrderedDict()

    def note(self, kind: str, key: Hashable, rows: int, patches: int) -> None:
        """`rows` are the whole item's, and `patches` those that are encoded now."""
        whole = rows * self._patches_a_row
        seen = self.seen.setdefault(key, _Seen(rows * self._bytes_a_row))
        figures.PASSES.add(patches / whole, kind)
        figures.PATCHES_ENCODED.add(patches, kind)
        if (again := min(patches, seen.patches + patches - whole)) > 0:
            if seen.patches % whole == 0 or key != next(reversed(self.seen)):  # and not just its next slice
                seen.reach = self._reach(key)
            figures.PATCHES_AGAIN.add(again, kind)
            if needed := next((size for size in figures.CACHE_SIZES_MB if size << 20 >= seen.reach), None):
                figures.PATCHES_BY_REACH.add(again, str(needed))
        seen.patches += patches
        self.seen.move_to_end(key)
        if len(self.seen) > _RECENT_ITEMS:
            self.seen.popitem(last=False)

    def _reach(self, key: Hashable) -> int:
        reach = 0
        for other, seen in reversed(self.seen.items()):
            reach += seen.size
            if other == key:
                break
        return reach


_history: History | None = None


def start(model_config: Any) -> None:
    """In a scheduler of one of our models, once it has metrics."""
    global _history
    flags = cast(upstream.CacheSize, load(upstream.Environment).envs)
    figures.EMBEDDING_CACHE.set(flags.SGLANG_VLM_CACHE_SIZE_MB.get() << 20)
    for size in figures.CACHE_SIZES_MB:
        figures.PATCHES_BY_REACH.add(0, str(size))
    for counter, kind in product(
        (figures.PASSES, figures.PATCHES_ENCODED, figures.PATCHES_AGAIN), figures.KINDS
    ):
        counter.add(0, kind)
    vision = model_config.hf_config.vision_config
    levels = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    _history = History(
        vision.spatial_merge_size**2, levels * model_config.hidden_size * model_config.dtype.itemsize
    )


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


def flush(site: Site, *args: object, **kwargs: object) -> object:
    """No cache could have spared what is encoded again after a flush."""
    is_flushed = site.original(*args, **kwargs)
    if _history and is_flushed:
        _history.seen.clear()
    return is_flushed
