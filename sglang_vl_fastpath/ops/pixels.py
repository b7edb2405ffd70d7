"""Turns uint8 frames into the normalised patches that a vision tower takes, in one pass."""

from functools import partial

import numpy as np
import torch

from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES, Kernel, claim_outputs, is_dense
from sglang_vl_fastpath.ops.threads import split

CPU_KERNEL = Kernel("patchify_cpu")


def patchify(
    frames: torch.Tensor,
    table: torch.Tensor,
    patch: int,
    merge: int,
    temporal: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Patches (count, 3 * temporal * patch * patch) in merge-block order, in the type of `table`.

    `frames` is uint8 (time, 3, height, width) on the CPU, with any strides; an image is one frame, and
    the last frame repeats to fill its time step. `table` (3, 256) holds each byte's value per channel.
    """
    cpu, block = torch.device("cpu"), patch * merge
    if frames.dtype != torch.uint8 or not frames.is_cpu or frames.ndim != 4 or frames.shape[1] != 3:
        raise ValueError("frames must be a uint8 tensor of shape (time, 3, height, width) on the CPU")
    count, _, height, width = frames.shape
    if min(patch, merge, temporal) < 1 or not frames.numel() or height % block or width % block:
        raise ValueError(
            f"frames of {height} x {width} pixels do not divide into {merge} x {merge} patches of {patch}"
        )
    if table.dtype not in (*FLOAT_TYPES, torch.uint8) or not is_dense(table, (3, 256), table.dtype, cpu):
        raise ValueError("table must be a contiguous float or uint8 tensor of shape (3, 256) on the CPU")
    steps = -(-count // temporal)
    shape = (steps * (height // patch) * (width // patch), 3 * temporal * patch * patch)
    if out is None:
        out = allocate(shape, table.dtype)
    elif not is_dense(out, shape, table.dtype, cpu):
        raise ValueError(f"out must be a contiguous {table.dtype} tensor of shape {shape} on the CPU")
    claim_outputs({"out": out}, {"frames": frames, "table": table})

    if kernel := CPU_KERNEL.build(table.itemsize, patch):
        addresses = (out.data_ptr(), frames.data_ptr(), table.data_ptr())
        work = partial(kernel, *addresses, tuple(frames.shape), frames.stride(), (merge, temporal))
        split(work, steps * (height // block), out.nbytes)
    else:
        for step, target in enumerate(
            out.view(steps, height // block, width // block, merge, merge, 3, temporal, -1)
        ):
            chosen = frames[torch.arange(step * temporal, (step + 1) * temporal).clamp(max=count - 1)]
            values = table[torch.arange(3)[:, None, None], chosen.long()]
            values = values.reshape(temporal, 3, height // block, merge, patch, width // block, merge, patch)
            target.copy_(values.permute(2, 5, 3, 6, 1, 0, 4, 7).flatten(-2))
    return out


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised CPU memory from NumPy, which asks for huge pages: page faults cost more than the pass."""
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)
