"""Which towers our flow covers, and which of those can be captured as graphs."""

import sys

import torch

from sglang_vl_fastpath.common.graph_mode import is_in_vit_graph_mode
from sglang_vl_fastpath.towers import upstream
from sglang_vl_fastpath.towers.flow import PatchedFlow
from sglang_vl_fastpath.towers.hooks import first_foreign, has_global_hooks, is_hooked
from sglang_vl_fastpath.towers.kernels import block_norms
from sglang_vl_fastpath.towers.linears import is_quantised, is_sharded

# These read the segments on the device, and take `max_seqlen` as a bound.
_CAPTURABLE = (
    "VisionFlash3Attention",
    "VisionFlash4Attention",
    "VisionTritonAttention",
    "VisionAiterAttention",
)
# These need nothing but cu_seqlens, seq_lens and max_seqlen.
_COVERED = (*_CAPTURABLE, "VisionSdpaAttention", "VisionAMXAttention")


def backend_of(tower: upstream.Tower) -> str:
    # Someone may have replaced the block, and with it these attributes.
    return type(getattr(getattr(tower.blocks[0], "attn", None), "qkv_backend", None)).__name__


def has_cheap_empty_frames(tower: upstream.Tower) -> bool:
    """Whether an empty segment costs attention one block of threads at most, and not a full one's."""
    if backend_of(tower) == "VisionFlash3Attention":
        return torch.cuda.get_device_capability(tower.device)[0] == 9
    return backend_of(tower) == "VisionFlash4Attention"


def bypassed_by_settings(tower: upstream.Tower) -> str | None:
    if is_in_vit_graph_mode(tower):
        return "ViT graph mode is on"
    return None if (backend := backend_of(tower)) in _COVERED else f"{backend} is not covered"


def why_not_the_flow(kind: type[PatchedFlow], tower: upstream.Tower) -> str | None:
    stock, device = kind.stock(), tower.device.type
    if device not in ("cpu", "cuda") or getattr(stock, "_is_npu", False) or stock.is_npu():
        return "the device is not a CPU, CUDA or ROCm"
    if torch.is_autocast_enabled(device):
        return "autocast is on"
    if {type(block) for block in tower.blocks} != {
        getattr(sys.modules[kind.family.module], kind.family.block_class)
    }:
        return "a block is of another class"
    if reason := bypassed_by_settings(tower):
        return reason
    if has_global_hooks() or any(map(is_hooked, (*tower.blocks, *block_norms(tower)))):
        return "a block or a norm is hooked"
    if any(
        callable(vars(tower).get(name)) for name in (*vars(type(tower)), "rot_pos_emb") if name != "forward"
    ):
        return "a method of the tower is hooked"
    return None


def why_not_a_graph(flow: PatchedFlow) -> str | None:
    inner = list(flow.tower.modules())[1:]  # hooks on the tower itself run around a replay
    if flow.device.type != "cuda":
        return "the tower is not on a GPU"
    backend = backend_of(flow.tower)
    if backend not in _CAPTURABLE:
        return f"{backend} cannot be captured"
    if any(map(is_quantised, inner)):  # a scale for a whole tensor would let the padding reach real rows
        return "the tower is quantised"
    if any(map(is_sharded, inner)):
        return "the tower is sharded across ranks"
    if torch.is_grad_enabled():
        return "gradients are on"
    foreign = first_foreign(inner)
    if foreign is not None:
        return f"the tower's {type(foreign).__name__} is hooked or replaced"
    if flow.interpolation and not flow.kernels.adds_positions:
        return f"stock interpolates the position table, in place of {flow.family.name}_pos_embed"
    return None
