"""Turns 8-bit patches into the values that a vision tower takes, on any device."""

import functools
from collections.abc import Sequence

import torch

_CPU_BLOCK_VALUES = 1 << 18  # whose indices stay in a core's cache


def expand_bytes(patches: Sequence[torch.Tensor], table: torch.Tensor, repeats: int = 1) -> torch.Tensor:
    """The rows of all `patches`, with each byte looked up in its channel's row of `table` (3, 256).

    Each of `patches` is uint8 (count, 3 * n). Each channel's n values appear `repeats` times in the result.
    """
    width = patches[0].shape[-1]
    if table.shape != (3, 256) or width % 3 or repeats < 1:
        raise ValueError("table must have the shape (3, 256), and a patch three channels of equal size")
    if any(
        (one.dtype, one.shape[1:], one.device) != (torch.uint8, (width,), table.device) for one in patches
    ):
        raise ValueError("patches must be uint8 matrices of one width, on the table's device")
    if not table.is_cpu:
        return _look_up(patches, table, repeats)
    out = table.new_empty((sum(map(len, patches)), width * repeats))
    blocks = [block for one in patches for block in one.split(max(_CPU_BLOCK_VALUES // width, 1))]
    for block, rows in zip(blocks, out.split(list(map(len, blocks)))):
        rows.copy_(_look_up([block], table, repeats))
    return out


def _look_up(patches: Sequence[torch.Tensor], table: torch.Tensor, repeats: int) -> torch.Tensor:
    """One launch packs each of `patches` as indices, and one more reads the table for all."""
    counts, area = list(map(len, patches)), patches[0].shape[1] // 3
    index = table.new_empty((sum(counts), 3, repeats, area), dtype=torch.int32)
    for one, rows in zip(patches, index.split(counts)):
        frames = one.reshape(len(one), 3, 1, area).expand(rows.shape)
        torch.add(frames, _channel_starts(table.device), out=rows)
    return table.reshape(-1).index_select(0, index.view(-1)).view(len(index), 3 * repeats * area)


@functools.cache
def _channel_starts(device: torch.device) -> torch.Tensor:
    starts = torch.tensor([0, 256, 512], dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return starts.to(device, non_blocking=True).view(3, 1, 1)
