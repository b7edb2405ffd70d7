"""The receiving side of `byte_pixels`: expands an item's bytes on the device, just before the tower."""

import contextlib
import copy
import hashlib
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, cast

import torch

from sglang_vl_fastpath.common.families import QWEN3_GATHERING, TOWERS, inherits_unchanged
from sglang_vl_fastpath.common.item_marks import table_of
from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.ops.expand import expand_bytes
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler.embedding import features
from sglang_vl_fastpath.scheduler.upstream import Encode, Item, hashes_all_inputs

_IDENTIFYING = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")


def hide_bytes(
    patch: AppliedPatch | None, items: list[Item], encode: Encode, device: torch.device
) -> tuple[list[Item], Encode]:
    """Returns the items and the function that stock's code gets, so that it never sees or moves our bytes.

    Bytes that have arrived are expanded whatever has become of `patch`.
    """
    if not any(map(table_of, items)):
        return items, encode
    blanks = [_with_feature(item, None) if table_of(item) else item for item in items]
    originals = dict(zip(map(id, blanks), items))
    is_qwen3s_own = inherits_unchanged(encode, TOWERS["qwen3_vl"], QWEN3_GATHERING)
    gathers = is_qwen3s_own and patch and patch.sibling("qwen3_gathering")

    def encode_bytes(chosen: list[Item]) -> object:
        selected = [originals[id(blank)] for blank in chosen]
        if patch:
            patch.count_fast()
        return encode(selected if gathers else _expanded(selected, device))

    return blanks, encode_bytes


def gather(
    site: Site, self: Any, items: list[Item], indices: Iterable[int], preserve_for_reprefill: bool = False
) -> object:
    """Returns the pixel values of the items at `indices`. Qwen3-VL takes this step for its rank's items."""
    selected = [items[index] for index in indices]
    device = self.visual.device
    tables = set(map(table_of, selected))
    if len(tables) != 1 or None in tables:
        return site.original(self, _expanded(selected, device), range(len(selected)), preserve_for_reprefill)
    pixels = _values(selected, device, self.visual.dtype, may_borrow=preserve_for_reprefill)
    return (pixels, [], None) if preserve_for_reprefill else pixels


def hash_with_the_table(site: Site, self: Item) -> None:
    """Adds the table and the grid to an item's hash. SGLang 0.5 hashes the feature's bytes alone."""
    is_new = self.pad_value is None and self.hash is None
    site.original(self)
    if is_new and not hashes_all_inputs() and (table := table_of(self)):
        data = self.model_specific_data
        rest = repr([self.hash, *(data[name].tolist() if name in data else None for name in _IDENTIFYING)])
        self.set_hash(int.from_bytes(hashlib.sha256(table + rest.encode()).digest()[:8]))


def _expanded(items: Sequence[Item], device: torch.device) -> list[Item]:
    """Returns copies with values in place of bytes. The items keep their bytes, in case of a retraction."""
    found: list[Item] = []
    for table, group in groupby(items, table_of):
        selected = list(group)
        if table:
            values = _values(selected, device).split([len(item.feature) for item in selected])
            selected = list(map(_with_values, selected, values))
        found += selected
    return found


def _values(
    items: Sequence[Item], device: torch.device, dtype: torch.dtype | None = None, may_borrow: bool = False
) -> torch.Tensor:
    """Returns the pixel values of items that share one table, on the device."""
    table = byte_tables.unpack(cast(bytes, table_of(items[0])), device, dtype)
    with contextlib.ExitStack() as loans:
        sources = [
            loans.enter_context(features.borrow(item, device))
            if may_borrow
            else features.materialize(item, device)
            for item in items
        ]
        # Under SGLANG_MM_BUFFER_SIZE_MB, stock has passed every feature through float32.
        patches = [source.to(torch.uint8) for source in features.upload(sources, device)]
        return expand_bytes(patches, table.values, table.repeats)


def _with_feature(item: Item, feature: torch.Tensor | None) -> Item:
    clone = copy.copy(item)
    clone.feature = feature
    return clone


def _with_values(item: Item, values: torch.Tensor) -> Item:
    clone = _with_feature(item, values)
    clone.model_specific_data = {
        key: value for key, value in item.model_specific_data.items() if key != byte_tables.KEY
    }
    return clone
