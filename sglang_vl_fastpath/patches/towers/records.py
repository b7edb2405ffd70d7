"""Patches of the vision towers: for each family a layout, a fused norm and, with a table, an embedding."""

from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches.families import GLM, QWEN, adapter, inside

_ATTENTION = "sglang.srt.layers.attention.vision"
_NORMS = "sglang.srt.layers.layernorm"
_UTILS = "sglang.srt.models.utils"
_COORDINATES = inside(_UTILS, "merge_block_positions", "RotaryPosMixin.rot_pos_ids")
_ROTARY_TABLE = ("sglang.srt.layers.rotary_embedding.base:RotaryEmbedding.get_cos_sin",)
_RMS_NORM = (
    *(f"{_NORMS}:RMSNorm.forward{kind}" for kind in ("", "_native", "_cpu", "_cuda", "_hip", "_aiter")),
    *inside("sglang.kernels.fused_op", "BaseFusedOp.forward", "BaseFusedOp._resolve_forward_method"),
)


def _family(
    family: str,
    models: str,
    tower: str,
    block: str,
    *,
    layout: tuple[str, ...],
    relies_on: tuple[str, ...],
    norm: tuple[str, ...] = (),
    pos_embed: tuple[str, ...] = (),
) -> list[Patch]:
    """`layout`, `norm` and `pos_embed` name what each patch takes over beyond the usual."""
    module = f"sglang.srt.models.{family}"
    patches = [
        Patch(
            f"{family}_layout",
            "exact",
            models,
            why="Stock rebuilds its indices item by item, and reads `max_seqlen` back from the device.",
            retire_when="stock builds the tower's layout on the host",
            modules=(module,),
            replaces={
                f"{module}:{tower}.forward": adapter(f"towers.{family}:Tower.forward"),
                f"{module}:{tower}.__init__": adapter(f"towers.{family}:Tower.built"),
                f"{module}:{tower}._apply": adapter(f"towers.{family}:Tower.built"),
            },
            takes_over=(
                *inside(module, f"{tower}.rot_pos_emb", f"{block}.forward"),
                f"{_ATTENTION}:prepare_vision_attention_metadata",
                *layout,
            ),
            relies_on=(f"{_ATTENTION}:VisionAttentionMetadata", *relies_on),
        ),
        Patch(
            f"{family}_norm",
            "rounding",
            models,
            why="Stock runs a block's residual adds, or one of the two, as separate passes over memory.",
            retire_when="stock carries the residual from block to block",
            modules=(module,),
            takes_over=(f"{module}:{block}.forward", *norm),
            relies_on=(f"{module}:{block}.__init__",),
            needs=f"{family}_layout",
        ),
    ]
    if pos_embed:
        patches.append(
            Patch(
                f"{family}_pos_embed",
                "rounding",
                models,
                why="Stock interpolates the position table in two dimensions at once, for every item anew.",
                retire_when="stock interpolates each axis in turn, once for each shape",
                modules=(module,),
                takes_over=pos_embed,
                needs=f"{family}_layout",
            )
        )
    return patches


TOWER_PATCHES = (
    *_family(
        "qwen2_vl",
        "Qwen2-VL",
        "Qwen2VisionTransformer",
        "Qwen2VisionBlock",
        layout=(f"{_UTILS}:compute_cu_seqlens_from_grid_numpy",),
        relies_on=("sglang.srt.models.qwen2_vl:Qwen2VisionRotaryEmbedding",),
    ),
    *_family(
        "qwen2_5_vl",
        "Qwen2.5-VL",
        "Qwen2_5_VisionTransformer",
        "Qwen2_5_VisionBlock",
        layout=(
            *_COORDINATES,
            *inside(_UTILS, "vision_position_ids", "vision_window_index", "permute_inv"),
            "sglang.srt.models.qwen2_5_vl:Qwen2_5_VisionTransformer.get_window_index",
        ),
        relies_on=("sglang.srt.models.qwen2_5_vl:Qwen2_5_VisionRotaryEmbedding",),
        norm=_RMS_NORM,
    ),
    *_family(
        "qwen3_vl",
        "Qwen3-VL(-MoE), Qwen3.5",
        "Qwen3VLMoeVisionModel",
        "Qwen3_VisionBlock",
        layout=_COORDINATES,
        # Attention widens half-width rotary tables; we hand it the wide ones.
        relies_on=(
            *_ROTARY_TABLE,
            *inside(_ATTENTION, "VisionAttention.forward", "VisionAttention._forward_fast"),
        ),
        pos_embed=(
            *inside(
                "sglang.srt.models.qwen3_vl",
                "Qwen3VLMoeVisionModel.fast_pos_embed_interpolate_from_list",
                "Qwen3VLMoeVisionModel.fast_pos_embed_interpolate_vectorized",
            ),
            "sglang.srt.layers.vocab_parallel_embedding:VocabParallelEmbedding.forward",
        ),
    ),
    *_family(
        "glm4v",
        GLM,
        "Glm4vVisionModel",
        "Glm4vVisionBlock",
        layout=(),
        relies_on=_ROTARY_TABLE,
        norm=(*_RMS_NORM, "sglang.srt.models.glm4v:Glm4vRMSNorm.forward"),
        pos_embed=("sglang.srt.models.glm4v:Glm4vVisionEmbeddings.forward",),
    ),
    Patch(
        "triton",
        "rounding",
        f"{QWEN}, {GLM}",
        why="SGLang has no fused add-LayerNorm on a GPU. Gives the `_norm` patches our kernel there.",
        retire_when="SGLang ships a fused add-LayerNorm",
        modules=(_NORMS,),
        default=False,
    ),
)
