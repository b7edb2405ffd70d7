"""The geometry of one frame of h x w patches, computed once for each shape."""

from typing import Literal, NamedTuple

import numpy as np
import torch

from sglang_vl_fastpath.ops.cache import geometry_cache

Interpolation = Literal["bilinear", "bicubic"]
TAPS: dict[Interpolation, int] = {"bilinear": 2, "bicubic": 4}


class Windows(NamedTuple):
    order: np.ndarray  # the merge blocks, window by window
    inverse: np.ndarray
    sizes: np.ndarray  # patches in each window
    coordinates: np.ndarray  # as `coordinates`, in this order


class Taps(NamedTuple):
    """Output i is the sum of table[indices[i]] * weights[i]."""

    indices: np.ndarray
    weights: np.ndarray


@geometry_cache
def coordinates(h: int, w: int, merge: int) -> np.ndarray:
    """(row, column, row, column) of each patch in merge-block order; twice, as rotary tables are."""
    result = np.empty((h // merge, w // merge, merge, merge, 4), np.int32)
    result[..., 0] = result[..., 2] = np.arange(h, dtype=np.int32).reshape(-1, 1, merge, 1)
    result[..., 1] = result[..., 3] = np.arange(w, dtype=np.int32).reshape(1, -1, 1, merge)
    return result.reshape(-1, 4)


@geometry_cache
def windows(h: int, w: int, merge: int, window: int) -> Windows:
    """Windows of `window` x `window` merge blocks, smaller at the right and lower edges."""
    rows, columns = np.arange(h // merge) // window, np.arange(w // merge) // window
    window_of_block = (rows[:, None] * (columns[-1] + 1) + columns).ravel()
    order = window_of_block.argsort(kind="stable").astype(np.int32)
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    sizes = (np.bincount(window_of_block) * merge**2).astype(np.int32)
    by_block = coordinates(h, w, merge).reshape(len(order), -1)
    return Windows(order, inverse, sizes, by_block.take(order, axis=0).reshape(-1, 4))


@geometry_cache
def axis_taps(size: int, side: int, interpolation: Interpolation) -> Taps:
    """Resamples one axis of a table from `side` to `size` cells. Coordinates are float32, as in stock."""
    if interpolation == "bilinear":  # corners aligned
        source = torch.linspace(0, side - 1, size, dtype=torch.float32, device="cpu").numpy()
        offsets = np.arange(2)
    else:  # cell centres aligned, through the [-1, 1] range that grid_sample takes
        unit = (np.arange(size, dtype=np.float32) + 0.5) / size * 2 - 1
        source = ((unit + 1) * side - 1) / 2
        offsets = np.arange(-1, 3)
    cells = np.floor(source)[:, None] + offsets
    distance = np.abs(source[:, None] - cells)
    weights = 1 - distance if interpolation == "bilinear" else _cubic(distance)
    return Taps(cells.clip(0, side - 1).astype(np.int32), weights.astype(np.float32))


@geometry_cache
def patch_taps(h: int, w: int, merge: int, side: int, interpolation: Interpolation) -> Taps:
    """Each patch in merge-block order, from a table that is already resampled to h x side."""
    row, column = coordinates(h, w, merge)[:, :2].T
    indices, weights = axis_taps(w, side, interpolation)
    return Taps(indices.take(column, axis=0) + row[:, None] * side, weights.take(column, axis=0))


def cell_taps(h: int, w: int, merge: int, side: int, interpolation: Interpolation) -> Taps:
    """(patch, 2, taps): the table's rows and its columns that each patch reads, in merge-block order."""
    places = coordinates(h, w, merge)[:, :2] + np.array([0, h], np.int32)
    axes = zip(axis_taps(h, side, interpolation), axis_taps(w, side, interpolation))
    return Taps(*(np.concatenate(both).take(places, axis=0) for both in axes))


def _cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    """Keys' convolution kernel, with torch's parameter."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far)
