"""Interpolates a position table row by row, and adds each patch's embedding to every frame that has it."""

from typing import Any

import numpy as np
import torch
from numba import types

from sglang_vl_fastpath.ops.kernels.memory import compile_serial, float_access

_INDICES = types.Array(types.int32, 2, "C", readonly=True)
_WEIGHTS = types.Array(types.float32, 2, "C", readonly=True)


def compile_kernel(dtype: torch.dtype, taps: int) -> Any:
    load, store = float_access(dtype)
    size = types.intp

    @compile_serial(types.void(*[size] * 5, *[_INDICES, _WEIGHTS] * 2, types.int64[::1], size, size))
    def add_pos_embed(
        x: int,
        table: int,
        side: int,
        width: int,
        merge: int,
        row_taps: np.ndarray,
        row_weights: np.ndarray,
        column_taps: np.ndarray,
        column_weights: np.ndarray,
        frame_starts: np.ndarray,
        start: int,
        stop: int,
    ) -> None:
        columns = len(column_taps)
        strip = np.empty((side, width), np.float32)  # the table, interpolated to one row of patches
        embedding = np.empty(width, np.float32)
        for row in range(start, stop):
            filled = -1
            for column in range(columns):
                # Taps only move right, so each cell of the strip is filled once, when first needed.
                for cell in range(max(filled + 1, column_taps[column, 0]), column_taps[column, taps - 1] + 1):
                    filled = cell
                    target = strip[cell]
                    for tap in range(taps):
                        first, weight = (row_taps[row, tap] * side + cell) * width, row_weights[row, tap]
                        for i in range(width):
                            target[i] = weight * load(table, first + i) + (
                                target[i] if tap else np.float32(0)
                            )
                for tap in range(taps):
                    source, weight = strip[column_taps[column, tap]], column_weights[column, tap]
                    for i in range(width):
                        embedding[i] = weight * source[i] + (embedding[i] if tap else np.float32(0))
                block = row // merge * (columns // merge) + column // merge
                patch = (block * merge + row % merge) * merge + column % merge
                for frame_start in frame_starts:
                    first = (frame_start + patch) * width
                    for i in range(width):
                        store(x, first + i, load(x, first + i) + embedding[i])

    return add_pos_embed
