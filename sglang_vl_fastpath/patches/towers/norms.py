"""Chooses the kernel that fuses a tower's residual adds into its norms."""

from typing import cast

import torch
from torch import nn

from sglang_vl_fastpath.layers.add_norm import (
    AddNorm,
    Norm,
    our_kernel_for,
    with_its_own_kernel,
    with_our_kernel,
)
from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream


def build_kernel(norm: Norm, patch: AppliedPatch) -> None:
    if _wants_our_kernel(norm, patch):
        kernel, variant = our_kernel_for(norm)
        kernel.build(*variant)


def choose(
    norms: list[Norm], dtype: torch.dtype, device: torch.device, patch: AppliedPatch
) -> AddNorm | None:
    """How to run `norms` fused, or None to call each block as it is."""
    first = norms[0]
    if torch.is_grad_enabled():
        patch.step_aside("gradients are on")
    elif not _are_alike(norms, dtype, device):
        patch.step_aside("the norms are unusual, or differ from each other or from the tower")
    elif _wants_our_kernel(first, patch):
        kernel, variant = our_kernel_for(first)
        if kernel.is_built(*variant):
            patch.ran()
            if device.type == "cuda" and (triton := patch.sibling("triton")):
                triton.ran()
            return with_our_kernel
        patch.step_aside("its kernel was not built with the tower")
    elif (rms := _as_rms_norm(first)) is None:
        patch.step_aside("SGLang has no fused add-LayerNorm here; on a GPU, +triton brings one")
    elif _is_one_kernel(rms):
        patch.ran()
        return with_its_own_kernel
    else:
        patch.step_aside("SGLang's RMSNorm is not a fused kernel here; on a GPU, +triton brings one")
    return None


def is_usual(norm: Norm) -> bool:
    """Whether it normalises whole rows, and keeps their type."""
    if not isinstance(norm, load(upstream.Norms).RMSNorm):
        return True
    rms = cast(upstream.RmsNorm, norm)
    return rms.variance_size_override is None and rms.override_orig_dtype is None and not rms.fp32_residual


def _are_alike(norms: list[Norm], dtype: torch.dtype, device: torch.device) -> bool:
    parameters = [parameter for norm in norms for parameter in norm._parameters.values()]
    return (
        len({type(norm) for norm in norms}) == 1
        and len(parameters) > 0
        and all(p is not None and p.dtype == dtype and p.device == device for p in parameters)
        and all(map(is_usual, norms))
    )


def _as_rms_norm(norm: Norm) -> upstream.RmsNorm | None:
    return cast(upstream.RmsNorm, norm) if type(norm) is load(upstream.Norms).RMSNorm else None


def _is_one_kernel(norm: upstream.RmsNorm) -> bool:
    """In plain torch, a norm with a residual takes more launches than the add that it saves."""
    fused = {
        "forward_cuda": True,
        "forward_aiter": True,
        "forward_hip": load(upstream.Norms)._has_vllm_rms_norm,
        "forward_cpu": load(upstream.Norms)._is_cpu_amx_available,
    }
    method = norm._forward_method or norm._resolve_forward_method()
    is_forced = load(upstream.FusedOps).get_fused_op_backend() is not None
    return not is_forced and fused.get(getattr(method, "__name__", ""), False)


def _wants_our_kernel(norm: Norm, patch: AppliedPatch) -> bool:
    is_layer_norm = (
        type(norm) is nn.LayerNorm and nn.LayerNorm.forward.__code__.co_qualname == "LayerNorm.forward"
    )
    rms = _as_rms_norm(norm)
    if not (is_layer_norm or rms) or norm.weight.dtype not in FLOAT_TYPES:
        return False
    if rms and any(type(norm) in ops for ops in rms._oot_forward_registry.values()):
        return False  # a platform plugin brings its own
    if norm.weight.is_cuda:
        return patch.sibling("triton") is not None
    return norm.weight.is_cpu and (is_layer_norm or not load(upstream.Norms)._is_cpu_amx_available)
