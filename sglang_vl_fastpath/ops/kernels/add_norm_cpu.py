"""Add and normalise in one pass over memory: each row stays in the cache between the steps."""

from typing import Any

import numpy as np
import torch

from sglang_vl_fastpath.ops.kernels.memory import compile_serial, float_access


def compile_kernel(dtype: torch.dtype, centred: bool) -> Any:
    """`centred` gives LayerNorm, otherwise RMSNorm. A zero address stands for no residual, or no bias."""
    load, store = float_access(dtype)

    @compile_serial("void(intp, intp, intp, intp, intp, float32, intp, intp, intp)")
    def add_norm(
        out: int, x: int, residual: int, weight: int, bias: int, eps: float, width: int, start: int, stop: int
    ) -> None:
        row = np.empty(width, np.float32)
        scale = np.empty(width, np.float32)
        shift = np.empty(width, np.float32)
        for i in range(width):
            scale[i] = load(weight, i)
            shift[i] = load(bias, i) if bias else np.float32(0)

        for first in range(start * width, stop * width, width):
            total = squares = mean = np.float32(0)
            if residual:
                for i in range(width):
                    value = load(x, first + i) + load(residual, first + i)
                    store(residual, first + i, value)
                    row[i] = value
                    total += value
                    squares += value * value
            else:
                for i in range(width):
                    value = load(x, first + i)
                    row[i] = value
                    total += value
                    squares += value * value
            if centred:
                mean = total / np.float32(width)
                if total * mean < squares * np.float32(0.5):
                    squares -= total * mean
                else:  # the mean is so large that this difference would cancel
                    squares = np.float32(0)
                    for i in range(width):
                        squares += (row[i] - mean) * (row[i] - mean)
            factor = np.float32(1) / np.sqrt(squares / np.float32(width) + eps)
            for i in range(width):
                value = (row[i] - mean if centred else row[i]) * factor * scale[i]
                store(out, first + i, value + shift[i] if centred else value)

    return add_norm
