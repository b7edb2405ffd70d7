"""Ways to run a norm module with the residual add fused in. The module keeps its parameters and names."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from sglang_vl_fastpath.ops.add_norm import add_layer_norm, add_rms_norm, kernel_for
from sglang_vl_fastpath.ops.kernel import Kernel

# (norm, x, residual) -> (norm(x + residual), x + residual). With a residual, it may overwrite both.
AddNorm = Callable[[Any, torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]


def with_our_kernel(
    norm: Any, x: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(norm, nn.LayerNorm):
        return add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)
    return add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)


def with_its_own_kernel(
    norm: Any, x: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For SGLang's RMSNorm, which takes a residual."""
    return (norm(x), x) if residual is None else norm(x, residual)


def our_kernel_for(norm: Any) -> tuple[Kernel, tuple[Hashable, ...]]:
    centred = isinstance(norm, nn.LayerNorm)
    return kernel_for(norm.weight, centred, centred and norm.bias is not None)
