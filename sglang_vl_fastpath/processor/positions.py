"""The adapters of the M-RoPE patches."""

import torch

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops.mrope import QWEN_MODEL_TYPES
from sglang_vl_fastpath.ops.spans import Span, block, positions_from_spans
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import upstream


def rope_index(site: Site, *args: object, **kwargs: object) -> object:
    try:
        result = getattr(ops, site.name)(*args, **kwargs)  # an op has the name of what it replaces
    except ops.IrregularPrompt as irregular:  # raised while reading the input; nothing is written to
        site.patch.step_aside(str(irregular))
    else:
        site.patch.ran()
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
    """Qwen3's shortcut, which knows each image's span and so need not search the prompt."""
    if not (self.model_type in QWEN_MODEL_TYPES and self.model_type.startswith("qwen3")):
        return site.original(self, input_len, mm_items, dtype, device)  # the patch is not for this model
    spans = _image_spans(mm_items, self._spatial_merge_size, input_len) if dtype == torch.long else None
    if spans is None:
        site.patch.left()
        return site.original(self, input_len, mm_items, dtype, device)
    site.patch.ran()
    positions, end = positions_from_spans(input_len, spans)
    return torch.from_numpy(positions[:, None]).to(device), torch.full((1, 1), end - input_len, device=device)


def _image_spans(items: list[upstream.Item], merge: int, length: int) -> list[Span] | None:
    """None unless every item is one image, in order, whose span fits its grid."""
    spans, cursor = [], 0
    for item in items:
        grid = item.model_specific_data.get("image_grid_thw")
        if not (item.is_image() and isinstance(grid, torch.Tensor) and grid.shape == (1, 3)):
            return None
        if grid.dtype != torch.long or not item.offsets or len(item.offsets) != 1:
            return None
        [(start, last)], [(t, h, w)] = item.offsets, grid.tolist()
        shape = (t, h // merge, w // merge)
        if (
            min(shape) < 1
            or start < cursor
            or last >= length
            or shape[0] * shape[1] * shape[2] != last + 1 - start
        ):
            return None
        cursor = last + 1
        spans.append((start, cursor, iter([block(*shape)])))
    return spans or None
