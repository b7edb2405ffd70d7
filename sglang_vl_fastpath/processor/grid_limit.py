"""Refuses absurd grids in the HTTP process. Clients can send their own with preprocessed input."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

MAX_SIDE = 1 << 16
MAX_PATCHES = 1 << 24  # four million tokens


def check_own_grids(items: Sequence[Mapping[str, object]]) -> None:
    grids = [item.get(key) for item in items for key in ("image_grid_thw", "video_grid_thw")]
    check_total(sum(_patches(grid) for grid in grids if grid is not None))


def check_total(patches: int) -> None:
    if patches > MAX_PATCHES:
        raise ValueError(f"The request's grids hold {patches} patches; the limit is {MAX_PATCHES}.")


def _patches(grid: object) -> int:
    try:
        rows = np.array(grid.tolist() if isinstance(grid, torch.Tensor) else grid, np.float64).reshape(-1, 3)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("A grid must be a list of (t, h, w) rows of integers.") from None
    if not ((rows >= 0) & (rows <= MAX_SIDE)).all():
        raise ValueError(f"Each entry of a grid must be between 0 and {MAX_SIDE}.")
    # An empty frame still costs a row here and there, so it counts as a patch.
    return int(rows.clip(min=1).prod(axis=1).sum())
