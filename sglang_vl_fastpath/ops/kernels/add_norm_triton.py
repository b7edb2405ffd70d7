"""Add and normalise on a GPU, one row to a program, as LayerNorm or RMSNorm."""

from typing import Any

import torch
import triton
import triton.language as tl

from sglang_vl_fastpath.ops.kernel import on_device_of


@triton.jit
def add_norm_kernel(  # type: ignore[no-untyped-def]
    out,  # Triton reads annotations as types of its own, so pointers have none
    x,
    residual,
    weight,
    bias,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CENTRED: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns  # a long video passes 2^31 elements
    row = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + offsets, row.to(residual.dtype.element_ty), mask=inside)
    if CENTRED:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    row *= tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, row.to(out.dtype.element_ty), mask=inside)


def launch(
    out: torch.Tensor,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
) -> None:
    """Runs on the current stream of x's device. The row count is no argument, so it never recompiles."""
    width = x.shape[-1]
    block = 1 << (width - 1).bit_length()
    with on_device_of(x):
        add_norm_kernel[(x.numel() // width,)](
            out,
            x,
            residual,
            weight,
            bias,
            eps,
            width,
            block,
            centred,
            num_warps=min(max(block // 512, 1), 16),
        )


def compile_kernel(
    device: torch.device, dtype: torch.dtype, width: int, centred: bool, has_bias: bool
) -> Any:
    x, residual, weight = (torch.zeros(width, device=device, dtype=dtype) for _ in range(3))
    for added in (None, residual):
        launch(x, x, added, weight, weight if has_bias else None, 1e-6, centred)
    return launch
