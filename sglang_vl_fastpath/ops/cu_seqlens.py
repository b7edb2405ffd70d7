"""Attention boundaries from patch grids."""

from typing import Any

import numpy as np
import torch

_INT32_MAX = 2**31 - 1
_INT64_LIMIT = 2**63


def compute_cu_seqlens_from_grid_numpy(grid_thw: Any) -> torch.Tensor:
    """Zero, then the running total of patches after each frame of `grid_thw`, as int32 on the CPU.

    `grid_thw` is a tensor on any device, an array or a list of (t, h, w) rows of any integer type.
    Raises OverflowError if the total does not fit in int32, and ValueError for a malformed grid.
    """
    return torch.from_numpy(frame_boundaries(grid_thw))


def frame_boundaries(grid_thw: Any) -> np.ndarray:
    grid = _as_rows(grid_thw)
    bound = _INT64_LIMIT  # on the total
    if grid.dtype == np.int64 and len(grid):
        # Seen as unsigned, a negative entry is huge, so one reduction covers both checks.
        flat = grid.view(np.uint64).ravel()
        bound = flat.item(flat.argmax()) ** 3 * len(grid)
    if bound >= _INT64_LIMIT:
        grid = _checked_exactly(grid)

    frames = grid[:, 0].copy()  # NumPy's `repeat` and `dot` are faster on a contiguous array
    sizes = grid[:, 1] * grid[:, 2]
    if bound > _INT32_MAX:
        _check_total(int(frames.dot(sizes)))
    lengths = sizes.astype(np.int32).repeat(frames)
    boundaries = np.empty(len(lengths) + 1, np.int32)
    boundaries[0] = 0
    np.add.accumulate(lengths, out=boundaries[1:])
    return boundaries


def _as_rows(grid_thw: Any) -> np.ndarray:
    if isinstance(grid_thw, torch.Tensor):
        if grid_thw.is_floating_point():  # NumPy lacks some of these types
            grid_thw = grid_thw.detach().float()
        grid = grid_thw.numpy() if grid_thw.is_cpu else grid_thw.cpu().numpy()
    else:
        grid = np.asarray(grid_thw)
        if grid.dtype.kind == "f" and not isinstance(grid_thw, np.ndarray):
            grid = np.array(grid_thw, dtype=object)  # NumPy turns integers past int64 into floats
    if grid.ndim == 2 and grid.shape[1] == 3:
        return grid
    if grid.shape == (0,):
        return grid.reshape(0, 3)
    raise ValueError(f"grid_thw must have shape (n, 3), not {grid.shape}")


def _checked_exactly(grid: np.ndarray) -> np.ndarray:
    """`grid` as int64 whose products cannot wrap. Unusual grids are checked in Python's integers."""
    if grid.dtype.kind in "iu" and grid.size and grid.min() >= 0 and int(grid.max()) ** 3 * len(grid) < 2**62:
        return grid.astype(np.int64)
    rows = grid.tolist()
    if any(type(entry) is not int for row in rows for entry in row):
        raise ValueError(f"grid_thw must hold integers, not {grid.dtype}")
    if any(entry < 0 for row in rows for entry in row):
        raise ValueError("grid_thw has a negative entry")
    _check_total(sum(t * h * w for t, h, w in rows))
    frames = sum(t for t, _, _ in rows)
    if frames > _INT32_MAX:
        raise OverflowError(f"grid_thw has {frames} frames, more than int32 can count")
    return np.array([(t, h * w if t else 0, 1) for t, h, w in rows], np.int64).reshape(-1, 3)


def _check_total(total: int) -> None:
    if total > _INT32_MAX:
        raise OverflowError(f"grid_thw has {total} patches in all, but cu_seqlens holds at most {_INT32_MAX}")
