"""Refuses sizes and grids that cannot be served. Clients can send their own grids with preprocessed input."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.types import MediaRequest

MAX_SIDE = 1 << 16
MAX_PATCHES = 1 << 24  # four million tokens


def check_plan(request: MediaRequest, plan: Plan) -> None:
    """Refuses an item that must keep its size, and whose size the model cannot take."""
    config = plan.processor_config
    name = f"{request.kind} {request.index}"
    source, planned = (f"{width}x{height}" for height, width in (plan.source_hw, plan.size_hw))
    if not config["do_resize"] and any(side % config.factor for side in plan.size_hw):
        raise ValueError(
            f"This model's processor does not resize, and {name} is {planned}. "
            f"Its sides must be multiples of {config.factor}."
        )
    if request.options.keeps_its_size and plan.size_hw != plan.source_hw:
        raise ValueError(
            f"do_resize is false, and {name} is {source}. "
            f"Its sides must be multiples of {config.factor} within the server's limits, as in {planned}."
        )


def check_preprocessed(items: Sequence[Mapping[str, object]]) -> None:
    grids = [item.get(name) for item in items for name in ("image_grid_thw", "video_grid_thw")]
    check_total(sum(_count_patches(grid) for grid in grids if grid is not None))


def check_total(patches: int) -> None:
    if patches > MAX_PATCHES:
        raise ValueError(f"The request's grids hold {patches} patches; the limit is {MAX_PATCHES}.")


def _count_patches(grid: object) -> int:
    try:
        rows = np.array(grid.tolist() if isinstance(grid, torch.Tensor) else grid, np.float64).reshape(-1, 3)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("A grid must be a list of (t, h, w) rows of integers.") from None
    if not ((rows >= 0) & (rows <= MAX_SIDE)).all():
        raise ValueError(f"Each entry of a grid must be between 0 and {MAX_SIDE}.")
    # An empty frame still costs a row here and there, so it counts as a patch.
    return int(rows.clip(min=1).prod(axis=1).sum())
