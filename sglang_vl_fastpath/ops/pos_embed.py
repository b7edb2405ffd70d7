"""Adds an interpolated position table to patch embeddings. The table is read afresh on every call."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sglang_vl_fastpath.ops.geometry import TAPS, Interpolation, axis_taps
from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES, Kernel, claim_outputs, is_dense
from sglang_vl_fastpath.ops.layout import Layout, tap_pieces
from sglang_vl_fastpath.ops.threads import split
from sglang_vl_fastpath.ops.upload import send

CPU_KERNEL = Kernel("pos_embed_cpu")


def add_pos_embed(x: torch.Tensor, table: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Add to `x` (patches, width), in place, the `table` (side * side, width) resampled to each frame.

    `layout` comes from `vision_layout(..., table=(side, interpolation))`. Each distinct shape is
    interpolated once, one axis after the other, in float32.
    """
    if layout.table is None:
        raise ValueError("the layout was built without a table")
    side, interpolation = layout.table
    width, device = x.shape[-1], layout.coordinates.device
    if x.dtype not in FLOAT_TYPES or not is_dense(x, (layout.patches, width), x.dtype, device):
        raise ValueError(f"x must be a contiguous float tensor of {layout.patches} rows on {device}")
    if not is_dense(table, (side * side, width), x.dtype, device):
        raise ValueError(
            f"table must be a contiguous {x.dtype} tensor of shape {(side * side, width)} on {device}"
        )
    claim_outputs({"x": x}, {"table": table})

    if "cells" in layout.taps:
        _for_each_patch(x, table, layout.taps, side)
    elif x.is_cpu and (kernel := CPU_KERNEL.build(x.dtype, TAPS[interpolation])):
        _with_kernel(kernel, x, table, layout, side, interpolation)
    else:
        taps = layout.taps or send(tap_pieces(layout.runs, layout.merge, side, interpolation), device)
        _with_torch(x, table, taps, side, TAPS[interpolation])
    return x


def _with_kernel(
    kernel: Any, x: torch.Tensor, table: torch.Tensor, layout: Layout, side: int, interpolation: Interpolation
) -> None:
    frame_starts: dict[tuple[int, int], list[int]] = defaultdict(list)
    for frames, h, w, start in layout.runs:
        frame_starts[h, w] += range(start, start + frames * h * w, h * w)
    width = x.shape[1]
    for (h, w), starts in frame_starts.items():
        taps = (*axis_taps(h, side, interpolation), *axis_taps(w, side, interpolation))
        work = partial(
            kernel, x.data_ptr(), table.data_ptr(), side, width, layout.merge, *taps, np.array(starts)
        )
        split(work, h, len(starts) * h * w * width * 4)


def _for_each_patch(x: torch.Tensor, table: torch.Tensor, taps: dict[str, torch.Tensor], side: int) -> None:
    """Both axes at once, for a padded layout: no tensor's size may depend on the frames' shapes."""
    rows, columns = taps["cells"].view(len(x), 2, -1).unbind(1)
    down, across = taps["cell weights"].view(torch.float32).view(len(x), 2, -1).unbind(1)
    cells = (rows[:, :, None] * side + columns[:, None]).flatten(1)
    weights = (down[:, :, None] * across[:, None]).flatten(1)
    x.add_(F.embedding_bag(cells, table.float(), per_sample_weights=weights, mode="sum"))


def _with_torch(
    x: torch.Tensor, table: torch.Tensor, taps: dict[str, torch.Tensor], side: int, count: int
) -> None:
    """The same few launches for any number of shapes. Unlike a matrix product, it never drops to TF32."""

    def resample(source: torch.Tensor, indices: str, weights: str) -> torch.Tensor:
        factors = taps[weights].view(torch.float32).view(-1, count)
        return F.embedding_bag(taps[indices].view(-1, count), source, per_sample_weights=factors, mode="sum")

    width = x.shape[1]
    rows = resample(table.float().view(side, -1), "rows", "row weights")
    embeddings = resample(rows.view(-1, width), "patches", "patch weights")
    if "repeats" in taps:
        embeddings = embeddings.to(x.dtype).index_select(0, taps["repeats"])
    x.view(-1, *embeddings.shape).add_(embeddings)
