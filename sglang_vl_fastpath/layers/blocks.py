"""The loop over a tower's pre-norm blocks, each with `norm1`, `attn`, `norm2` and `mlp`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from sglang_vl_fastpath.layers.add_norm import AddNorm
from sglang_vl_fastpath.layers.mlps import Mlp

Arguments = Sequence[Mapping[str, Any]]  # for each block's attention
Tap = Callable[[int, torch.Tensor], None]  # reads a block's output before the next attention runs


def run_blocks(blocks: Iterable[Any], x: torch.Tensor, arguments: Arguments, tap: Tap) -> torch.Tensor:
    """Call each block as it is. `x` is (patches, width); outputs are (patches, 1, width)."""
    x = x.unsqueeze(1)
    for index, block in enumerate(blocks):
        x = block(x, **arguments[index])
        tap(index, x)
    return x


def run_fused_blocks(
    blocks: Sequence[Any], x: torch.Tensor, arguments: Arguments, tap: Tap, add_norm: AddNorm, mlp: Mlp | None
) -> torch.Tensor:
    """As `run_blocks`, with the residual carried from block to block so that each add is part of a norm.

    `x` is overwritten.
    """
    residual = None
    for index, block in enumerate(blocks):
        x, residual = add_norm(block.norm1, x, residual)
        if index:
            tap(index - 1, residual.unsqueeze(1))
        x = _rows(block.attn, x.unsqueeze(1).transpose(0, 1), **arguments[index])
        x, residual = add_norm(block.norm2, x, residual)
        x = mlp(block.mlp, x).contiguous() if mlp else _rows(block.mlp, x.unsqueeze(1))
    x = (x if residual is None else residual.add_(x)).unsqueeze(1)
    tap(len(blocks) - 1, x)
    return x


def _rows(module: Any, x: torch.Tensor, **arguments: Any) -> torch.Tensor:
    """The module's output as contiguous rows that may be overwritten."""
    rows = module(x, **arguments).reshape(-1, x.shape[-1]).contiguous()
    return rows.clone() if module._forward_hooks else rows  # a hook may have kept it
