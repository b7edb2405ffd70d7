"""The one place that chooses a tower's kernels: for its norms, its activations and its position table."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, cast

import torch
from torch import nn

from sglang_vl_fastpath.layers import add_norm, mlps
from sglang_vl_fastpath.layers.add_norm import AddNorm, Norm
from sglang_vl_fastpath.layers.flow import Kernels
from sglang_vl_fastpath.ops import pos_embed
from sglang_vl_fastpath.ops.geometry import TAPS
from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES, Kernel, is_dense
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.towers import upstream
from sglang_vl_fastpath.towers.flow import PatchedFlow
from sglang_vl_fastpath.towers.hooks import first_foreign, is_as_written
from sglang_vl_fastpath.towers.linears import is_quantised

Outcomes = dict[AppliedPatch, str | None]  # why each patch leaves a call to stock, or None if it serves it


class Helpers(NamedTuple):
    """The patches that join a tower's layout, where they are in force."""

    norm: AppliedPatch | None
    triton: AppliedPatch | None
    pos_embed: AppliedPatch | None
    graph: AppliedPatch | None
    angles: AppliedPatch | None


def helpers_of(kind: type[PatchedFlow], layout: AppliedPatch) -> Helpers:
    norm = layout.sibling(f"{kind.family.name}_norm")
    positions = layout.sibling(f"{kind.family.name}_pos_embed") if kind.interpolation else None
    angles = layout.sibling("rotary_angles") if "rotary_angles" in layout.record.uses else None
    return Helpers(norm, norm and norm.sibling("triton"), positions, layout.sibling("tower_graph"), angles)


def block_norms(tower: upstream.Tower) -> list[Norm]:
    return [block._modules[name] for block in tower.blocks for name in ("norm1", "norm2")]


def build(kind: type[PatchedFlow], tower: upstream.Tower, helpers: Helpers) -> None:
    """Compile what `choose` may pick."""
    for kernel, variant in _compiled(kind, tower, helpers):
        kernel.build(*variant)


def choose(kind: type[PatchedFlow], tower: upstream.Tower, helpers: Helpers) -> tuple[Kernels, Outcomes]:
    kernels, outcomes = Kernels(), Outcomes()
    if helpers.norm:
        found = _add_norm(tower, helpers)
        outcomes[helpers.norm] = found if isinstance(found, str) else None
        kernels = Kernels(None if isinstance(found, str) else found)
    if helpers.triton and tower.device.type == "cuda" and kernels.add_norm in add_norm.OURS:
        outcomes[helpers.triton] = None
        kernels = kernels._replace(mlp=_mlp(kind, tower))
    if helpers.pos_embed:
        outcomes[helpers.pos_embed] = reason = _why_stock_interpolates(kind, tower)
        kernels = kernels._replace(adds_positions=reason is None)
    if helpers.angles and tower.dtype != torch.float32:
        outcomes[helpers.angles] = None
        kernels = kernels._replace(wide_angles=True)
    return kernels, outcomes


def is_usual(norm: Norm) -> bool:
    """Whether it normalises whole rows, and keeps their type."""
    if not isinstance(norm, load(upstream.Norms).RMSNorm):
        return True
    rms = cast(upstream.RmsNorm, norm)
    return rms.variance_size_override is None and rms.override_orig_dtype is None and not rms.fp32_residual


def _compiled(
    kind: type[PatchedFlow], tower: upstream.Tower, helpers: Helpers
) -> Iterator[tuple[Kernel, tuple[Hashable, ...]]]:
    block = tower.blocks[0]
    if helpers.norm and _wants_our_kernel(block.norm1, helpers):
        yield add_norm.our_kernel_for(block.norm1)
        if block.norm1.weight.is_cuda and kind.fused_mlp(block.mlp) is mlps.with_quick_gelu:
            yield mlps.QUICK_GELU, mlps.quick_gelu_variant(block.mlp)
    if helpers.pos_embed and kind.interpolation and tower.device.type == "cpu" and tower.dtype in FLOAT_TYPES:
        yield pos_embed.CPU_KERNEL, (tower.dtype, TAPS[kind.interpolation])


def _add_norm(tower: upstream.Tower, helpers: Helpers) -> AddNorm | str:
    """How to run the blocks' norms fused, or why each block is called as it is."""
    norms = block_norms(tower)
    if torch.is_grad_enabled():
        return "gradients are on"
    if not _are_alike(norms, tower):
        return "the norms are unusual, or differ from each other or from the tower"
    if _wants_our_kernel(norms[0], helpers):
        kernel, variant = add_norm.our_kernel_for(norms[0])
        if not kernel.is_built(*variant):
            return "its kernel was not built with the tower"
        # Only SGLang's plain layers are sure to return rows of the tower's type and width.
        inner = list(tower.modules())[1:]
        is_plain = first_foreign(inner) is None and not any(map(is_quantised, inner))
        return add_norm.with_our_kernel_unchecked if is_plain else add_norm.with_our_kernel
    rms = _as_rms_norm(norms[0])
    if rms is None:
        return "SGLang has no fused add-LayerNorm here; on a GPU, +triton brings one"
    if not _is_one_kernel(rms):
        return "SGLang's RMSNorm is not a fused kernel here; on a GPU, +triton brings one"
    return add_norm.with_its_own_kernel


def _mlp(kind: type[PatchedFlow], tower: upstream.Tower) -> mlps.Mlp | None:
    modules = [block.mlp for block in tower.blocks]
    if first_foreign(part for module in modules for part in module.modules()) is not None:
        return None
    fused, *others = set(map(kind.fused_mlp, modules))
    if fused is mlps.with_quick_gelu:
        others += [
            None for module in modules if not mlps.QUICK_GELU.is_built(*mlps.quick_gelu_variant(module))
        ]
    return None if others else fused


def _why_stock_interpolates(kind: type[PatchedFlow], tower: upstream.Tower) -> str | None:
    assert kind.interpolation
    if torch.is_grad_enabled():
        return "gradients are on"
    if reason := kind.why_stock_interpolates(tower):
        return reason
    table = kind.position_table(tower)
    if tower.dtype not in FLOAT_TYPES or not is_dense(table, table.shape, tower.dtype, tower.device):
        return "the position table differs from the tower in type or device"
    if round(len(table) ** 0.5) ** 2 != len(table):
        return "the position table is not square"
    if table.is_cpu and not pos_embed.CPU_KERNEL.is_built(tower.dtype, TAPS[kind.interpolation]):
        return "its kernel was not built with the tower"
    return None


def _are_alike(norms: list[Norm], tower: upstream.Tower) -> bool:
    parameters = [parameter for norm in norms for parameter in norm._parameters.values()]
    row = tower.patch_embed.proj.weight.shape[:1]
    return (
        len({type(norm) for norm in norms}) == 1
        and len(parameters) > 0
        and all(p is not None and is_dense(p, row, tower.dtype, tower.device) for p in parameters)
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


def _wants_our_kernel(norm: Norm, helpers: Helpers) -> bool:
    is_layer_norm = type(norm) is nn.LayerNorm and is_as_written(nn.LayerNorm)
    rms = _as_rms_norm(norm)
    if not (is_layer_norm or rms) or norm.weight.dtype not in FLOAT_TYPES:
        return False
    if rms and any(type(norm) in ops for ops in rms._oot_forward_registry.values()):
        return False  # a platform plugin brings its own
    if norm.weight.is_cuda:
        return helpers.triton is not None
    return norm.weight.is_cpu and (is_layer_norm or not load(upstream.Norms)._is_cpu_amx_available)
