"""Patches of the index arithmetic."""

from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches.families import BASE_PROCESSOR, GLM, QWEN, QWEN_PROCESSOR, adapter

_SHORTCUT = f"{QWEN_PROCESSOR}:QwenVLImageProcessor._compute_image_only_mrope_positions_from_offsets"


def _mrope(name: str, function: str, models: str, why: str) -> Patch:
    homes = ("sglang.srt.multimodal.mrope_rope_index", "sglang.srt.layers.rotary_embedding.mrope_rope_index")
    return Patch(
        name,
        "exact",
        models,
        why,
        retire_when="stock builds positions in time linear in the prompt, without a torch call per span",
        modules=("sglang.srt.layers.rotary_embedding.mrope",),
        replaces={f"{home}:{function}": adapter(f"positions.adapters:{function}") for home in homes},
    )


INDEX_PATCHES = (
    Patch(
        "cu_seqlens",
        "exact",
        "Qwen2-VL, Qwen3-VL in graph mode, GLM-Image",
        why="Stock wraps silently at 2^31 patches. The tower layouts use the same function.",
        retire_when="stock sums in int64 and checks the total",
        modules=("sglang.srt.models.utils",),
        replaces={
            "sglang.srt.models.utils:compute_cu_seqlens_from_grid_numpy": adapter(
                "positions.adapters:cu_seqlens"
            )
        },
    ),
    _mrope(
        "qwen_mrope",
        "get_rope_index",
        QWEN,
        "Stock makes many small torch calls on the event loop, and is quadratic for Qwen3 video.",
    ),
    _mrope(
        "glm_mrope", "get_rope_index_glm4v", GLM, "Stock loops over every token in Python, on the event loop."
    ),
    Patch(
        "qwen3_image_mrope",
        "exact",
        "Qwen3-VL(-MoE), Qwen3.5",
        why="Stock's shortcut for image-only prompts rebuilds every image's positions.",
        retire_when="stock reuses the positions of equal grids",
        modules=(QWEN_PROCESSOR,),
        replaces={_SHORTCUT: adapter("positions.adapters:image_only_positions")},
    ),
    Patch(
        "grid_limit",
        "exact",
        f"{QWEN}, {GLM}",
        why="A client's own grid can make stock allocate without bound, or stop the scheduler.",
        retire_when="stock bounds the grids of preprocessed input",
        modules=(BASE_PROCESSOR,),
        replaces={
            f"{BASE_PROCESSOR}:BaseMultimodalProcessor.load_mm_data": adapter(
                "frontend.grid_limit:load_mm_data"
            )
        },
    ),
)
