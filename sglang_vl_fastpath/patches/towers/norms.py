"""Chooses the kernel that fuses a tower's residual adds into its norms."""

from typing import Any

import torch
from torch import nn

from sglang_vl_fastpath.layers.add_norm import AddNorm, our_kernel_for, with_its_own_kernel, with_our_kernel
from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES
from sglang_vl_fastpath.patcher.applied import AppliedPatch


def build_kernel(norm: Any, patch: AppliedPatch) -> None:
    if _wants_our_kernel(norm, patch):
        kernel, variant = our_kernel_for(norm)
        kernel.build(*variant)


def choose(
    norms: list[Any], dtype: torch.dtype, device: torch.device, layout: AppliedPatch, name: str
) -> AddNorm | None:
    """How to run `norms` fused under the patch `name`, or None to call each block as it is."""
    patch = layout.sibling(name)
    if patch is None:
        return None
    first = norms[0]
    if torch.is_grad_enabled():
        patch.step_aside("gradients are on")
        return None
    if not _are_alike(norms, dtype, device):
        patch.step_aside("the norms differ from each other or from the tower")
        return None
    if _wants_our_kernel(first, patch):
        kernel, variant = our_kernel_for(first)
        if kernel.is_built(*variant):
            patch.ran()
            if device.type == "cuda" and (triton := patch.sibling("triton")):
                triton.ran()
            return with_our_kernel
        patch.step_aside("its kernel was not built with the tower")
    elif _is_rms_norm(first) and _is_one_kernel(first):
        patch.ran()
        return with_its_own_kernel
    elif _is_rms_norm(first):
        patch.step_aside("SGLang's RMSNorm is not a fused kernel here; on a GPU, +triton brings one")
    else:
        patch.step_aside("SGLang has no fused add-LayerNorm here; on a GPU, +triton brings one")
    return None


def _are_alike(norms: list[Any], dtype: torch.dtype, device: torch.device) -> bool:
    parameters = [parameter for norm in norms for parameter in norm._parameters.values()]
    return (
        len({type(norm) for norm in norms}) == 1
        and len(parameters) > 0
        and all(p is not None and p.dtype == dtype and p.device == device for p in parameters)
    )


def _is_rms_norm(norm: Any) -> bool:
    from sglang.srt.layers.layernorm import RMSNorm

    return type(norm) is RMSNorm


def _is_one_kernel(norm: Any) -> bool:
    """In plain torch, a norm with a residual takes more launches than the add that it saves."""
    from sglang.kernels.fused_op import get_fused_op_backend
    from sglang.srt.layers import layernorm

    fused = {
        "forward_cuda": True,
        "forward_aiter": True,
        "forward_hip": layernorm._has_vllm_rms_norm,
        "forward_cpu": layernorm._is_cpu_amx_available,
    }
    method = norm._forward_method or norm._resolve_forward_method()
    return get_fused_op_backend() is None and fused.get(getattr(method, "__name__", ""), False)


def _wants_our_kernel(norm: Any, patch: AppliedPatch) -> bool:
    from sglang.srt.layers import layernorm

    is_layer_norm = (
        type(norm) is nn.LayerNorm and nn.LayerNorm.forward.__code__.co_qualname == "LayerNorm.forward"
    )
    if not (is_layer_norm or _is_rms_norm(norm)) or norm.weight.dtype not in FLOAT_TYPES:
        return False
    if not is_layer_norm and any(type(norm) in ops for ops in norm._oot_forward_registry.values()):
        return False  # a platform plugin brings its own
    if norm.weight.is_cuda:
        return patch.sibling("triton") is not None
    return norm.weight.is_cpu and (is_layer_norm or not layernorm._is_cpu_amx_available)
