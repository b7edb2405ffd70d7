"""Writes each item's pad values over its placeholder tokens, for the prefix cache to match on."""

from array import array
from typing import cast

import numpy as np

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream

_TOKEN_FIELDS = {"IMAGE": "im_token_id", "VIDEO": "video_token_id", "AUDIO": "audio_token_id"}


def pad_mm_tokens(site: Site, input_ids: array, mm_inputs: upstream.Inputs) -> array:
    """Returns the prompt's ids with the pad values in place."""
    is_plain = isinstance(input_ids, array) and input_ids.typecode == "q"
    if not site.patch.takes(is_plain and _are_in_order(mm_inputs.mm_items, len(input_ids))):
        return site.original(input_ids, mm_inputs)
    return _padded(input_ids, mm_inputs)


def stock_pads_alike() -> bool:
    """The patch's probe. Returns whether stock pads short spans, long spans and a kind without
    a token alike.
    """
    stock, kinds = load(upstream.Padding), load(upstream.Kinds).Modality
    spans = {"IMAGE": [(1, 2)], "VIDEO": [(4, 14), (16, 20)], "AUDIO": [(22, 27)]}
    make = load(upstream.Items).MultimodalDataItem
    items = [
        make(modality=kinds[kind], offsets=offsets, hash=offsets[0][0]) for kind, offsets in spans.items()
    ]
    for item in items:
        item.set_pad_value()
    prompt = array("q", range(30)), stock.MultimodalInputs(mm_items=items, im_token_id=1, video_token_id=2)
    return stock.pad_mm_tokens(*prompt) == _padded(*prompt)


def _padded(input_ids: array, mm_inputs: upstream.Inputs) -> array:
    padded = input_ids[:]
    tokens = np.frombuffer(padded, np.int64)
    for item in mm_inputs.mm_items:
        if getattr(mm_inputs, _TOKEN_FIELDS[item.modality.name]) is not None:
            values = np.array(cast(upstream.PaddedItem, item).padding_values(), np.int64)
            longest = max(last + 1 - first for first, last in item.offsets)
            pattern = np.tile(values, -(-longest // len(values)))
            for first, last in item.offsets:
                tokens[first : last + 1] = pattern[: last + 1 - first]
    return padded


def _are_in_order(items: list[upstream.Item], length: int) -> bool:
    """Returns whether every item is SGLang's own and has spans, all inside the prompt and apart."""
    kind = load(upstream.Items).MultimodalDataItem
    if not items or not all(
        type(item) is kind and item.offsets and item.modality.name in _TOKEN_FIELDS for item in items
    ):
        return False
    end = 0
    for first, last in sorted(span for item in items for span in map(tuple, item.offsets)):
        if not end <= first <= last:
            return False
        end = last + 1
    return end <= length
