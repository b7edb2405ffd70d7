"""Ways to run a norm module with the residual add fused in. The module keeps its parameters and names."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import nn

from sglang_vl_fastpath.ops.add_norm import (
    add_layer_norm,
    add_norm_unchecked,
    add_rms_norm,
    kernel_for,
    plain_add_norm,
)
from sglang_vl_fastpath.ops.kernel import Kernel


class Norm(Protocol):
    """torch's LayerNorm or RMSNorm, or SGLang's RMSNorm."""

    def __call__(self, *tensors: torch.Tensor) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...


# (norm, x, residual) -> (norm(x + residual), x + residual). With a residual, it may overwrite both.
AddNorm = Callable[[Norm, torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]


def with_our_kernel(
    norm: Norm, x: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(norm, nn.LayerNorm):
        return add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)
    eps = (
        norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    )  # SGLang's name, or torch's
    return add_rms_norm(x, residual, norm.weight, eps)


def with_our_kernel_unchecked(
    norm: Norm, x: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For torch's LayerNorm or SGLang's RMSNorm, between layers that are known to give it what it takes."""
    if isinstance(norm, nn.LayerNorm):
        return add_norm_unchecked(x, residual, norm.weight, norm.bias, norm.eps, True)
    return add_norm_unchecked(x, residual, norm.weight, None, norm.variance_epsilon, False)


OURS = (with_our_kernel, with_our_kernel_unchecked)


def with_plain_torch(
    norm: Norm, x: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For torch's own norms."""
    centred = isinstance(norm, nn.LayerNorm)
    return plain_add_norm(x, residual, norm.weight, norm.bias if centred else None, norm.eps, centred)


def with_its_own_kernel(
    norm: Norm, x: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For SGLang's RMSNorm, which takes a residual."""
    return (norm(x), x) if residual is None else norm(x, residual)


def our_kernel_for(norm: Norm) -> tuple[Kernel, tuple[Hashable, ...]]:
    centred = isinstance(norm, nn.LayerNorm)
    return kernel_for(norm.weight, centred, centred and norm.bias is not None)
