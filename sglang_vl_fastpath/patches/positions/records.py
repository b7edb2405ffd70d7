from sglang_vl_fastpath.patcher.records import Models, Patch
from sglang_vl_fastpath.patches.families import PROCESSORS, QWEN, QWEN2_VL, QWEN3_VL
from sglang_vl_fastpath.patches.naming import adapter

_UTILS = "sglang.srt.models.utils"
_MROPE = "sglang.srt.layers.rotary_embedding.mrope"
_SHORTCUT = f"{QWEN.processor}._compute_image_only_mrope_positions_from_offsets"

POSITION_PATCHES = (
    Patch(
        "cu_seqlens",
        "exact",
        Models("Qwen2-VL, Qwen3-VL in graph mode, GLM-Image", QWEN2_VL.types),
        why="Stock wraps silently at 2^31 patches. The tower layouts use the same function.",
        retire_when="stock sums in int64 and checks the total",
        module=_UTILS,
        replaces={f"{_UTILS}:compute_cu_seqlens_from_grid_numpy": adapter("positions.adapters:cu_seqlens")},
    ),
    *(
        Patch(
            f"{family.prefix}_mrope",
            "exact",
            family.models,
            family.mrope_why,
            retire_when="stock builds positions in time linear in the prompt, without a torch call per span",
            module=_MROPE,
            replaces={f"{_MROPE}:{family.mrope_function}": adapter("positions.adapters:rope_index")},
        )
        for family in PROCESSORS
    ),
    Patch(
        "qwen3_image_mrope",
        "exact",
        QWEN3_VL,
        why="Stock's shortcut for image-only prompts rebuilds every image's positions.",
        retire_when="stock reuses the positions of equal grids",
        module=QWEN.module,
        replaces={_SHORTCUT: adapter("positions.adapters:image_only_positions")},
    ),
)
