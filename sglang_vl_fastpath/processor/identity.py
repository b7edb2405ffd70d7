"""The identity by which SGLang's prefix cache and embedding cache know an item."""

import hashlib
import zlib
from typing import Any

import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import items, upstream
from sglang_vl_fastpath.processor.cache.entries import Entry, Identity

_FIELDS = ("hash", "identity", "pad_value", "pad_values")  # SGLang 0.5.22 has only two of them


def of_the_item_alone(owner: upstream.Processor, tenant: object, entry: Entry) -> Identity:
    """From its pixels, its grid, its timing and the request's salt."""
    item: Any = _hashed(owner, entry)
    [part] = entry.parts
    hashed = getattr(item, "identity", None) or item.hash
    digest = hashlib.sha256(
        repr([hashed, part.grid, part.seconds, part.step_seconds, tenant]).encode()
    ).digest()
    item.set_identity(digest) if upstream.hashes_all_inputs() else item.set_hash(int.from_bytes(digest[:8]))
    return _of(item)


def is_wrong_in_a_scheduler(entry: Entry) -> bool:
    """Whether hashing it there would not give `as_in_stock`."""
    return entry.parts[0].name is not None or _has_unhashed_timing(entry)


def as_in_stock(owner: upstream.Processor, entry: Entry) -> Identity:
    """A corrected item stays apart from stock's version of it."""
    if entry.parts[0].name is not None:
        return _of(_named(owner, entry.parts[0].kind, named_hash(entry)))
    item = _hashed(owner, entry)
    if _has_unhashed_timing(entry):
        item.set_hash(_mixed(item.hash, [part.step_seconds for part in entry.parts]))
    return _of(item)


def _of(item: upstream.Item) -> Identity:
    return {name: getattr(item, name) for name in _FIELDS if hasattr(item, name)}


def _hashed(owner: upstream.Processor, entry: Entry) -> upstream.Item:
    item = items.item_of(owner, entry)
    if load(upstream.Context).get_mm().mm_feature_transport == "cuda_vmm":  # whose mark is hashed too
        items.mark_for_deferral(owner, [item])
    item.set_pad_value()
    return item


def named_hash(entry: Entry) -> int:
    """Of an image on SGLang's shorter way."""
    [part], resolve = entry.parts, load(upstream.QwenModule).resolve_multimodal_item_hash
    if upstream.hashes_all_inputs():
        return resolve(feature=(entry.feature, torch.tensor(part.grid, device="cpu")), namespace=part.name)
    stocks = resolve(existing_hash=0, namespace=part.name)
    return _mixed(stocks, (sorted(part.fixes), part.grid)) if part.is_corrected else stocks


def _named(owner: upstream.Processor, kind: str, value: int) -> upstream.Item:
    item = load(upstream.Items).MultimodalDataItem(modality=load(upstream.Kinds).Modality[kind.upper()])
    item.set_identity(value.to_bytes(32)) if upstream.hashes_all_inputs() else item.set_hash(value)
    return owner._postprocess_mm_items_before_transport([item], images=None)[0]


def _has_unhashed_timing(entry: Entry) -> bool:
    return not upstream.hashes_all_inputs() and any("video_time" in part.fixes for part in entry.parts)


def _mixed(value: Any, more: object) -> int:
    return value ^ zlib.crc32(repr(more).encode())
