from collections.abc import Callable

from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches.families import PROCESSORS, QWEN, QWEN2_VL, QWEN3_VL, both, only
from sglang_vl_fastpath.patches.model import Model
from sglang_vl_fastpath.patches.naming import adapter

_UTILS = "sglang.srt.models.utils"
_MROPE = "sglang.srt.layers.rotary_embedding.mrope"
_SHORTCUT = f"{QWEN.processor}._compute_image_only_mrope_positions_from_offsets"

_QWEN2_TYPES = ("qwen2_vl", "qwen2_5_vl")
_QWEN3_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def _of_type(*types: str) -> Callable[[Model], str | None]:
    """SGLang's own code chooses the positions by a model's type."""
    return lambda model: None if model.type in types else f"we do not know the positions of {model.type}"


POSITION_PATCHES = (
    Patch(
        "cu_seqlens",
        "exact",
        QWEN2_VL._replace(text="Qwen2-VL, Qwen3-VL in graph mode, GLM-Image"),
        why="Stock wraps silently at 2^31 patches. The tower layouts use the same function.",
        retire_when="stock sums in int64 and checks the total",
        module=_UTILS,
        replaces={f"{_UTILS}:compute_cu_seqlens_from_grid_numpy": adapter("positions.adapters:cu_seqlens")},
        roles=("scheduler", "encoder"),
    ),
    *(
        Patch(
            f"{family.prefix}_mrope",
            "exact",
            both(family.models, _of_type(*_QWEN2_TYPES, *_QWEN3_TYPES)) if family is QWEN else family.models,
            family.mrope_why,
            retire_when="stock builds positions in time linear in the prompt, without a torch call per span",
            module=_MROPE,
            replaces={f"{_MROPE}:{family.mrope_function}": adapter("positions.adapters:rope_index")},
            roles=("http", "scheduler"),
        )
        for family in PROCESSORS
    ),
    Patch(
        "qwen3_image_mrope",
        "exact",
        both(only(QWEN3_VL.text, lambda model: model.whole == "Qwen3VLProcessor"), _of_type(*_QWEN3_TYPES)),
        why="Stock's shortcut for image-only prompts rebuilds every image's positions.",
        retire_when="stock reuses the positions of equal grids",
        module=QWEN.module,
        replaces={_SHORTCUT: adapter("positions.adapters:image_only_positions")},
    ),
)
