"""Writes each item's pad values over its placeholder tokens, for the prefix cache to match on."""

from array import array
from typing import Any

import numpy as np

from sglang_vl_fastpath.patcher.sites import Site

_TOKEN_FIELDS = {"IMAGE": "im_token_id", "VIDEO": "video_token_id", "AUDIO": "audio_token_id"}


def pad_mm_tokens(site: Site, input_ids: Any, mm_inputs: Any) -> Any:
    if (
        not isinstance(input_ids, array)
        or input_ids.typecode != "q"
        or not _are_in_order(mm_inputs, input_ids)
    ):
        return site.original(input_ids, mm_inputs)
    if not site.patch.ready() or any(
        type(i) is not site.owner.MultimodalDataItem for i in mm_inputs.mm_items
    ):
        return site.original(input_ids, mm_inputs)
    site.patch.ran()
    padded = input_ids[:]
    tokens = np.frombuffer(padded, np.int64)
    for item in mm_inputs.mm_items:
        if getattr(mm_inputs, _TOKEN_FIELDS[item.modality.name]) is not None:
            values = np.array(item.padding_values(), np.int64)
            longest = max(last + 1 - first for first, last in item.offsets)
            pattern = np.tile(values, -(-longest // len(values)))
            for first, last in item.offsets:
                tokens[first : last + 1] = pattern[: last + 1 - first]
    return padded


def _are_in_order(mm_inputs: Any, input_ids: array) -> bool:
    """Whether every item has spans, all inside the prompt and apart. Stock says what the rest means."""
    items = mm_inputs.mm_items
    if not items or not all(item.offsets and item.modality.name in _TOKEN_FIELDS for item in items):
        return False
    end = 0
    for first, last in sorted(span for item in items for span in map(tuple, item.offsets)):
        if not end <= first <= last:
            return False
        end = last + 1
    return end <= len(input_ids)
