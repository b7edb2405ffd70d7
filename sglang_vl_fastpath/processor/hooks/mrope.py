"""The adapters of the M-RoPE patches."""

import math

import torch

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops.mrope import QWEN_MODEL_TYPES
from sglang_vl_fastpath.ops.spans import Span, block, positions_from_spans
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.hooks import upstream


def rope_index(site: Site, *args: object, **kwargs: object) -> object:
    """Returns the positions from the op that has the replaced function's name, or from stock for an odd
    prompt.
    """
    try:
        result = getattr(ops, site.name)(*args, **kwargs)
    except ops.IrregularPrompt as irregular:  # the op raises this before it has written anything
        site.patch.count_fallback(str(irregular))
    else:
        site.patch.count_fast()
        return result
    return site.original(*args, **kwargs)


def image_only_positions(
    site: Site,
    self: upstream.QwenProcessor,
    input_len: int,
    mm_items: list[upstream.Item],
    dtype: torch.dtype,
    device: torch.device,
) -> object:
    """Returns the positions by Qwen3's shortcut, which knows each image's span and need not search the
    prompt.
    """
    if not (self.model_type in QWEN_MODEL_TYPES and self.model_type.startswith("qwen3")):
        return site.original(self, input_len, mm_items, dtype, device)  # the patch is not for this model
    spans = _image_spans(mm_items, self._spatial_merge_size, input_len) if dtype == torch.long else None
    if spans is None:
        site.patch.count_fallback()
        return site.original(self, input_len, mm_items, dtype, device)
    site.patch.count_fast()
    positions, end = positions_from_spans(input_len, spans)
    return torch.from_numpy(positions[:, None]).to(device), torch.full((1, 1), end - input_len, device=device)


def _image_spans(items: list[upstream.Item], merge_size: int, length: int) -> list[Span] | None:
    """Returns None unless every item is one image, in order, whose span fits its grid."""
    spans = []
    cursor = 0
    for item in items:
        grid = item.model_specific_data.get("image_grid_thw")
        if not (item.is_image() and isinstance(grid, torch.Tensor) and grid.shape == (1, 3)):
            return None
        if grid.dtype != torch.long or not item.offsets or len(item.offsets) != 1:
            return None
        [(start, last)] = item.offsets
        [(steps, height, width)] = grid.tolist()
        shape = (steps, height // merge_size, width // merge_size)
        if min(shape) < 1 or start < cursor or last >= length or math.prod(shape) != last + 1 - start:
            return None
        cursor = last + 1
        spans.append((start, cursor, iter([block(*shape)])))
    return spans or None
