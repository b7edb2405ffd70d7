"""For each family a layout, a fused norm and, where it has a position table, an embedding.

The two opt-in patches serve all families, and each fix one.
"""

from collections.abc import Iterator
from functools import partial

from sglang_vl_fastpath.common.families import KNOWN_TOWERS, QWEN2_VL, TOWERS, TowerFamily
from sglang_vl_fastpath.common.naming import DETERMINISM, adapter, inside, protocols_of
from sglang_vl_fastpath.patcher.records import Hook, Patch

protocols = partial(protocols_of, "towers")

_ATTENTION = "sglang.srt.layers.attention.vision"
_NORMS = "sglang.srt.layers.layernorm"
_LOADING = "sglang.srt.model_executor.model_runner_components.load_model_utils"
_QWEN2_5, _QWEN3 = TOWERS["qwen2_5_vl"], TOWERS["qwen3_vl"]
_LAYOUTS = tuple(f"{name}_layout" for name in TOWERS)
# `forward_native` says what SGLang's RMSNorm computes. Its kernels only have to be its own.
_RMS_NORM = f"{_NORMS}:RMSNorm.forward_native"
_RMS_KERNELS = (
    *(f"{_NORMS}:RMSNorm.forward{kind}" for kind in ("", "_cpu", "_cuda", "_hip", "_aiter")),
    "sglang.kernels.fused_op:BaseFusedOp.forward",
)


def _patches(family: TowerFamily) -> Iterator[Patch]:
    name, module, rms = family.name, family.module, family.has_rms_norm
    tower, block = inside(module, family.tower_class, family.block_class)
    yield Patch(
        f"{name}_layout",
        "exact",
        family.models,
        why="Stock rebuilds its indices item by item, and reads `max_seqlen` back from the device.",
        retire_when="stock builds the tower's layout on the host",
        module=module,
        hook=Hook(
            replaces={f"{tower}.forward": adapter("towers.adapter:forward")},
            wraps={f"{tower}.{method}": adapter("towers.adapter:built") for method in ("__init__", "_apply")},
            takes_over=(
                f"{family.definer.module}:{family.definer.tower_class}.rot_pos_emb",
                f"{block}.forward",
                f"{_ATTENTION}:prepare_vision_attention_metadata",
                *family.layout,
            ),
            relies_on=(f"{_ATTENTION}:VisionAttentionMetadata", *family.relies_on),
            reads=protocols(
                f"Tower@{tower}",
                f"TowerModule@{family.definer.module}",
                "Attention",
                "Environment",
                "Flags",
                *family.reads,
            ),
            traits=family.traits,
        ),
        uses=("rotary_angles",) * (family is _QWEN2_5),
    )
    yield Patch(
        f"{name}_norm",
        "rounding",
        family.models,
        why="Stock runs a block's residual adds, or one of the two, as separate passes over memory.",
        retire_when="stock carries the residual from block to block",
        module=module,
        hook=Hook(
            takes_over=(f"{block}.forward", *family.norm, *[_RMS_NORM] * rms),
            bypasses=_RMS_KERNELS * rms,
            reads=(*DETERMINISM, *protocols("Norms", *("RmsNorm", "FusedOps") * rms)),
        ),
        needs=(f"{name}_layout",),
    )
    if family.pos_embed:
        yield Patch(
            f"{name}_pos_embed",
            "rounding",
            family.models,
            why="Stock interpolates the position table in two dimensions at once, for every item anew.",
            retire_when="stock interpolates each axis in turn, once for each shape",
            module=module,
            hook=Hook(
                takes_over=family.pos_embed,
                reads=DETERMINISM,
            ),
            needs=(f"{name}_layout",),
        )


_PATCHES = (
    *(patch for family in TOWERS.values() for patch in _patches(family)),
    Patch(
        "triton",
        "rounding",
        KNOWN_TOWERS,
        why="On a GPU, SGLang has no fused add-LayerNorm, and runs two towers' GELU as separate passes.",
        retire_when="SGLang ships a fused add-LayerNorm, and fuses these activations",
        module=_NORMS,
        hook=Hook(
            # The plan looks for hooks on these, so that one of them costs only its own activation.
            relies_on=tuple(target for family in TOWERS.values() for target in family.activation),
        ),
        needs=tuple(f"{name}_norm" for name in TOWERS),
        default=False,
    ),
    Patch(
        "tower_graph",
        "rounding",
        KNOWN_TOWERS,
        why="On a GPU a small image waits for hundreds of launches, each behind Python.",
        retire_when="SGLang's ViT graphs serve any layout, and are captured at start-up",
        module=_LOADING,
        hook=Hook(
            wraps={
                f"{_LOADING}:maybe_precompile_model_kernels_after_loading": adapter(
                    "towers.graph:after_loading"
                )
            },
            reads=(*DETERMINISM, *protocols("Loading", "Deployment", "Linear")),
        ),
        needs=_LAYOUTS,
        uses=_LAYOUTS,
        default=False,
    ),
    Patch(
        "rotary_angles",
        "fix",
        _QWEN2_5.models,
        why="Stock rounds the tower's rotary angles to 16 bits, which blurs the positions in a large image.",
        retire_when="stock takes cos and sin of float32 angles",
        module=_QWEN2_5.module,
        hook=Hook(
            wraps={
                f"{_QWEN2_5.module}:{_QWEN2_5.tower_class}.rot_pos_emb": adapter("towers.fixes:small_angles")
            },
            # Its callers must take only cos and sin of what it returns.
            relies_on=(f"{_QWEN2_5.module}:{_QWEN2_5.tower_class}.forward#rotary_pos_emb",),
            reads=protocols("Qwen25Tower"),
        ),
    ),
    Patch(
        "aligned_corners",
        "fix",
        _QWEN3.models,
        why="In ViT graph mode, stock interpolates the position table without aligning its corners.",
        retire_when="stock's graph path interpolates as its eager path does",
        module=_QWEN3.module,
        hook=Hook(
            wraps={
                f"{_QWEN3.module}:{_QWEN3.tower_class}._get_interpolation_indices": adapter(
                    "towers.fixes:aligned_corners"
                )
            },
            reads=protocols("Qwen3GraphTower"),
        ),
    ),
)
TOWER_PATCHES = tuple(patch._replace(roles=("scheduler", "encoder")) for patch in _PATCHES)

_UTILS = "sglang.srt.models.utils"
CU_SEQLENS = Patch(
    "cu_seqlens",
    "exact",
    QWEN2_VL._replace(text="Qwen2-VL, Qwen3-VL in graph mode, GLM-Image"),
    why="Stock wraps silently at 2^31 image patches.",
    retire_when="stock sums in int64 and checks the total",
    module=_UTILS,
    hook=Hook(
        replaces={f"{_UTILS}:compute_cu_seqlens_from_grid_numpy": adapter("towers.boundaries:cu_seqlens")},
    ),
    roles=("scheduler", "encoder"),
)
