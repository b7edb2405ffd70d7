"""RMSNorm and LayerNorm with the residual add fused in, for models of your own."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import nn

from sglang_vl_fastpath.layers.add_norm import Norm, with_our_kernel, with_plain_torch
from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES, overlap

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Device = torch.device | str | None


class _Fused(nn.Module):
    """Comes before one of torch's norms among the bases."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        triton: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
        self.triton = triton


class FusedAddRMSNorm(_Fused, nn.RMSNorm):
    """`forward(x)` gives norm(x), and `forward(x, residual)` gives (norm(x + residual), x + residual).

    As with SGLang's RMSNorm, a call with a residual may overwrite both arguments. On a CPU our kernel serves;
    the first call builds it. On a GPU, SGLang's serves if it is installed, and ours with `triton=True`.
    Plain torch serves everything else, gradients too.
    """

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Output:  # type: ignore[override]
        is_half = x.dtype in (torch.bfloat16, torch.float16)
        on_gpu = x.is_cuda and not self.triton and is_half and x.numel() > 0 and x.shape[-1] % 8 == 0
        if (
            residual is not None
            and on_gpu
            and _fits_a_kernel(self, x, residual)
            and (fused := _sglang_kernel())
        ):
            fused(x.view(-1, x.shape[-1]), residual.view(-1, x.shape[-1]), self.weight.data, self.eps)
            return x, residual
        return _forward(self, x, residual, self.triton)


class FusedAddLayerNorm(_Fused, nn.LayerNorm):
    """As `FusedAddRMSNorm`. SGLang has no kernel for it, so a GPU runs plain torch unless `triton=True`."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Output:  # type: ignore[override]
        return _forward(self, x, residual, self.triton)


def _forward(norm: Norm, x: torch.Tensor, residual: torch.Tensor | None, triton: bool) -> Output:
    is_ours = (x.is_cpu or (x.is_cuda and triton)) and _fits_a_kernel(norm, x, residual)
    result = (with_our_kernel if is_ours else with_plain_torch)(norm, x, residual)
    return result[0] if residual is None else result


def _fits_a_kernel(norm: Norm, x: torch.Tensor, residual: torch.Tensor | None) -> bool:
    rows = [x] if residual is None else [x, residual]
    tensors = [*rows, *norm.parameters()]
    return (
        x.dtype in FLOAT_TYPES
        and x.shape[-1:] == norm.weight.shape
        and all(t.dtype == x.dtype and t.device == x.device and t.is_contiguous() for t in tensors)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        and not torch.compiler.is_compiling()
        and (residual is None or (residual.shape == x.shape and not overlap(x, residual)))
    )


@functools.cache
def _sglang_kernel() -> Callable[..., object] | None:
    try:
        return None if torch.version.hip else importlib.import_module("sgl_kernel").fused_add_rmsnorm
    except ImportError:
        return None
