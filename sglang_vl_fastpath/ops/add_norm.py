"""Fused residual add and normalisation, in place, with float32 accumulation."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F

from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES, Kernel, claim_outputs, is_dense
from sglang_vl_fastpath.ops.threads import split

_CPU = Kernel("add_norm_cpu")
_TRITON = Kernel("add_norm_triton")


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return RMSNorm(x + residual) in `x`, and x + residual in `residual`. Both are overwritten.

    Without a residual, `x` is left as it is and returned as the residual. All tensors must be
    contiguous, on one device, and of one type: float32, bfloat16 or float16. None may need a gradient
    or overlap one that is overwritten. The first call builds a kernel, with numba on a CPU and with
    Triton on a GPU.
    """
    _check(x, residual, weight, None)
    return add_norm_unchecked(x, residual, weight, None, eps, centred=False)


def add_layer_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float = 1e-6,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `add_rms_norm`, for LayerNorm."""
    _check(x, residual, weight, bias)
    return add_norm_unchecked(x, residual, weight, bias, eps, centred=True)


def plain_add_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """In plain torch and in the type of the sum. It overwrites nothing, and has a gradient."""
    total = x if residual is None else x + residual
    weight, bias = weight.to(total.dtype), None if bias is None else bias.to(total.dtype)
    if centred:
        return F.layer_norm(total, weight.shape, weight, bias, eps), total
    return F.rms_norm(total, weight.shape, weight, eps), total


def kernel_for(weight: torch.Tensor, centred: bool, has_bias: bool) -> tuple[Kernel, tuple[Hashable, ...]]:
    """The kernel, and its variant, that serve a norm with this weight."""
    if weight.is_cpu:
        return _CPU, (weight.dtype, centred)
    return _TRITON, (weight.device, weight.dtype, len(weight), centred, has_bias)


def add_norm_unchecked(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For a caller that has made sure of all that `add_rms_norm` asks of its arguments."""
    out = torch.empty_like(x) if residual is None else x
    kernel, variant = kernel_for(weight, centred, bias is not None)
    compiled = kernel.build(*variant) if x.numel() and (x.is_cpu or x.is_cuda) else None
    if compiled is None:
        _plain_in_place(out, x, residual, weight, bias, eps, centred)
    elif x.is_cuda:
        compiled(out, x, residual, weight, bias, float(eps), centred)
    else:
        addresses = [
            0 if tensor is None else tensor.data_ptr() for tensor in (out, x, residual, weight, bias)
        ]
        width = x.shape[-1]
        split(lambda start, stop: compiled(*addresses, eps, width, start, stop), x.numel() // width, x.nbytes)
    return out, x if residual is None else residual


def _check(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    shape, dtype, device = x.shape, x.dtype, x.device
    if dtype not in FLOAT_TYPES or not shape:
        raise ValueError(
            f"x must be a float32, bfloat16 or float16 tensor of rows, not {dtype} {tuple(shape)}"
        )
    row = (shape[-1],)
    for name, tensor, expected in (
        ("x", x, shape),
        ("residual", residual, shape),
        ("weight", weight, row),
        ("bias", bias, row),
    ):
        if tensor is not None and not is_dense(tensor, expected, dtype, device):
            raise ValueError(
                f"{name} must be a contiguous {dtype} tensor of shape {tuple(expected)} on {device}"
            )
    parameters = {"weight": weight, "bias": bias}
    if residual is None:
        claim_outputs({}, {"x": x, **parameters})
    else:
        claim_outputs({"x": x, "residual": residual}, parameters)


@torch.no_grad()
def _plain_in_place(
    out: torch.Tensor,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
) -> None:
    wide = [None if tensor is None else tensor.float() for tensor in (residual, bias)]
    normed, total = plain_add_norm(x.float(), wide[0], weight.float(), wide[1], eps, centred)
    if residual is not None:
        residual.copy_(total)
    out.copy_(normed)
