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
from sglang_vl_fastpath.scheduler import features
from sglang_vl_fastpath.scheduler.upstream import Encode, Item, hashes_all_inputs

_IDENTIFYING = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")


def hidden(
    patch: AppliedPatch | None, items: list[Item], encode: Encode, device: torch.device
) -> tuple[list[Item], Encode]:
    """What stock's code gets in place of `items` and `encode`, so that it never sees or moves our bytes.

    Bytes that have arrived are expanded whatever has become of `patch`.
    """
    if not any(map(table_of, items)):
        return items, encode
    blanks = [_with_feature(item, None) if table_of(item) else item for item in items]
    whole = dict(zip(map(id, blanks), items))
    is_qwen3s_own = inherits_unchanged(encode, TOWERS["qwen3_vl"], QWEN3_GATHERING)
    gathers = is_qwen3s_own and patch and patch.sibling("qwen3_gathering")

    def encode_bytes(chosen: list[Item]) -> object:
        some = [whole[id(blank)] for blank in chosen]
        if patch:
            patch.ran()
        return encode(some if gathers else _expanded(some, device))

    return blanks, encode_bytes


def gather(
    site: Site, self: Any, items: list[Item], indices: Iterable[int], preserve_for_reprefill: bool = False
) -> object:
    """Qwen3-VL's own step, which a data-parallel encoder takes for its rank's items alone."""
    some, device = [items[index] for index in indices], self.visual.device
    tables = set(map(table_of, some))
    if len(tables) != 1 or None in tables:
        return site.original(self, _expanded(some, device), range(len(some)), preserve_for_reprefill)
    pixels = _values(some, device, self.visual.dtype, may_borrow=preserve_for_reprefill)
    return (pixels, [], None) if preserve_for_reprefill else pixels


def identify(site: Site, self: Item) -> None:
    """SGLang 0.5 hashes a feature's bytes alone, and these mean nothing without the rest."""
    is_new = self.pad_value is None and self.hash is None
    site.original(self)
    if is_new and not hashes_all_inputs() and (table := table_of(self)):
        data = self.model_specific_data
        rest = repr([self.hash, *(data[name].tolist() if name in data else None for name in _IDENTIFYING)])
        self.set_hash(int.from_bytes(hashlib.sha256(table + rest.encode()).digest()[:8]))


def _expanded(items: Sequence[Item], device: torch.device) -> list[Item]:
    """Copies with values in place of bytes. The items keep their bytes, for a prefill after a retraction."""
    found: list[Item] = []
    for table, group in groupby(items, table_of):
        some = list(group)
        if table:
            values = _values(some, device).split([len(item.feature) for item in some])
            some = list(map(_with_values, some, values))
        found += some
    return found


def _values(
    items: Sequence[Item], device: torch.device, dtype: torch.dtype | None = None, may_borrow: bool = False
) -> torch.Tensor:
    """Of items that have one table."""
    table = byte_tables.unpack(cast(bytes, table_of(items[0])), device, dtype)
    with contextlib.ExitStack() as loans:
        sources = [
            loans.enter_context(features.borrowed(item, device)) if may_borrow else features.own(item, device)
            for item in items
        ]
        # Under SGLANG_MM_BUFFER_SIZE_MB, stock has passed every feature through float32.
        patches = [one.to(torch.uint8) for one in features.uploaded(sources, device)]
        return expand_bytes(patches, table.values, table.repeats)


def _with_feature(item: Item, feature: torch.Tensor | None) -> Item:
    twin = copy.copy(item)
    twin.feature = feature
    return twin


def _with_values(item: Item, values: torch.Tensor) -> Item:
    twin = _with_feature(item, values)
    twin.model_specific_data = {k: v for k, v in item.model_specific_data.items() if k != byte_tables.KEY}
    return twin
