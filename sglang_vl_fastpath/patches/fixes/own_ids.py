"""Stock decodes a prompt of ids and tokenises the text again, which does not always give the same ids.

A sampled answer may end inside a character, or spell a word with other tokens than the tokenizer would.
"""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import GLM, QWEN
from sglang_vl_fastpath.patches.fixes.call import Call

Combined = tuple[list[upstream.Item], torch.Tensor, Any]  # the items, the ids and transformers' result
Combine = Callable[[upstream.Loaded], Combined]


def combine(call: Call, loaded: upstream.Loaded, tokenizer: Any, stock: Combine) -> Combined:
    """`stock(loaded)`, with the ids that the client sent. `tokenizer` is this thread's."""
    if call.sent_ids is None or call.preprocessed or not call.patch.cares_about("own_ids"):
        return stock(loaded)
    if call.expected_runs is not None:
        return _expanded(call, stock(loaded))
    ids, pads = call.sent_ids, {call.pad_id(kind): kind for kind in call.media}
    kinds = [pads[token] for token in ids if token in pads]
    is_sound = all(kinds.count(kind) == len(some) for kind, some in call.media.items())
    if not is_sound or _stock_keeps_them(call) or tokenizer(loaded.input_text)["input_ids"] == ids:
        return stock(loaded)
    if not call.patch.corrects("own_ids"):
        return stock(loaded)
    # transformers gets only the placeholders, and so shows what the pad token in each becomes.
    bare, marks = copy.copy(loaded), (GLM if call.is_glm else QWEN).marks
    placeholders = (call.pad(kind).join(marks[kind]) for kind in kinds)
    bare.input_text, bare.input_ids = tokenizer.eos_token.join(["", *placeholders, ""]), None
    combined = stock(bare)
    made = combined[1].flatten().tolist()
    fences = [place for place, token in enumerate(made) if token == tokenizer.eos_token_id]
    expansions = (made[start + 2 : stop - 1] for start, stop in pairwise(fences))
    whole = [one for token in ids for one in (next(expansions) if token in pads else [token])]
    return _with_ids(call, combined, whole)


def _stock_keeps_them(call: Call) -> bool:
    """Beside Qwen's images alone it does, unless it miscounts their tokens."""
    return not (call.is_glm or call.media["video"] or call.owner.image_config)


def _expanded(call: Call, combined: Combined) -> Combined:
    """The client's ids are complete. `expanded_ids` refuses them if they do not fit the media."""
    assert call.sent_ids is not None
    made = combined[2]["input_ids"].flatten().tolist()
    if made == call.sent_ids or _stock_keeps_them(call) or call.runs_in(made) != call.expected_runs:
        return combined
    return _with_ids(call, combined, call.sent_ids) if call.patch.corrects("own_ids") else combined


def _with_ids(call: Call, combined: Combined, ids: list[int]) -> Combined:
    items, made, result = combined
    pads = list(map(call.pad_id, call.media))
    before, after = (np.flatnonzero(np.isin(some, pads)) for some in (made.flatten().numpy(), ids))
    for item in items:
        item.offsets = list(map(tuple, after[before.searchsorted(item.offsets)].tolist()))
    own = torch.tensor([ids], dtype=made.dtype, device="cpu")
    result.update(input_ids=own, attention_mask=torch.ones_like(own))
    return items, own[0], result
