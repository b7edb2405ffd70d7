"""x * sigmoid(1.702 * x) on a GPU, in place and in float32."""

from typing import Any

import torch
import triton
import triton.language as tl

from sglang_vl_fastpath.ops.kernel import on_device_of

_BLOCK = 2048


@triton.jit
def quick_gelu_kernel(x, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns  # a long video passes 2^31 elements
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(x + offsets, (values * tl.sigmoid(1.702 * values)).to(x.dtype.element_ty), mask=inside)


def launch(x: torch.Tensor) -> None:
    """`x` is contiguous. The row count is no argument, so it never recompiles."""
    width = x.shape[-1]
    with on_device_of(x):
        quick_gelu_kernel[(x.numel() // width, -(-width // _BLOCK))](x, width, _BLOCK, num_warps=8)


def compile_kernel(device: torch.device, dtype: torch.dtype, width: int) -> Any:
    launch(torch.zeros(width, device=device, dtype=dtype))
    return launch
