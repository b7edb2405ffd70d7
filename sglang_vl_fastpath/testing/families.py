"""What sets the model families apart: their classes, prompt marks, pixel limits and tower sizes."""

from dataclasses import dataclass, replace
from typing import Any

from sglang_vl_fastpath.common import families


@dataclass(frozen=True)
class Family:
    name: str  # transformers' model_type, unless `type_name` gives that
    architecture: str
    tower: families.TowerFamily
    processors: tuple[str, str, str]  # transformers' whole, image and video processors
    patch_size: int
    image_pixels: tuple[int, int]
    video_pixels: tuple[int, int]
    small_text: dict[str, Any]
    small_vision: dict[str, Any]
    real_vision: dict[str, Any]  # the 7B to 9B model's tower
    image_mark: str = "<|vision_start|><|image_pad|><|vision_end|>"
    video_mark: str = "<|vision_start|><|video_pad|><|vision_end|>"
    processor: families.ProcessorFamily = families.QWEN
    # Each special token, by its role in the configuration
    tokens: tuple[tuple[str, str], ...] = (
        ("vision_start", "vision_start"),
        ("vision_end", "vision_end"),
        ("image", "image_pad"),
        ("video", "video_pad"),
    )
    width_key: str = "hidden_size"  # of the tower's configuration
    has_a_row_per_frame: bool = False  # in the grid that its tower takes
    prepares_video_on_cpu: bool = False  # beside a GPU too
    type_name: str | None = None

    @property
    def embedding_scale(self) -> float:
        """The width of the generated model's embeddings, as a share of the real one's."""
        name = "out_hidden_size" if "out_hidden_size" in self.real_vision else "hidden_size"
        return self.small_vision[name] / self.real_vision[name]

    def prompt(self, images: int = 0, videos: int = 0) -> str:
        return f"Look: {self.image_mark * images}{self.video_mark * videos} What is this?"


def _rope(sections: list[int], **extra: Any) -> dict[str, Any]:
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **extra}
    }


QWEN2_VL = Family(
    name="qwen2_vl",
    architecture="Qwen2VLForConditionalGeneration",
    tower=families.TOWERS["qwen2_vl"],
    processors=("Qwen2VLProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor"),
    patch_size=14,
    image_pixels=(3136, 12845056),
    video_pixels=(3136, 12845056),
    small_text=_rope([4, 6, 6]),
    small_vision={
        "depth": 4,
        "embed_dim": 64,
        "num_heads": 2,
        "hidden_size": 64,
        "mlp_ratio": 2,
        "in_chans": 3,
    },
    real_vision={"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 3584, "mlp_ratio": 4},
    width_key="embed_dim",
)
_SMALL_TOWER = {
    "depth": 4,
    "hidden_size": 64,
    "num_heads": 2,
    "intermediate_size": 128,
    "out_hidden_size": 64,
}
QWEN2_5_VL = replace(
    QWEN2_VL,
    name="qwen2_5_vl",
    width_key="hidden_size",
    architecture="Qwen2_5_VLForConditionalGeneration",
    tower=families.TOWERS["qwen2_5_vl"],
    processors=("Qwen2_5_VLProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor"),
    small_vision=_SMALL_TOWER | {"fullatt_block_indexes": [3], "window_size": 112, "tokens_per_second": 2},
    real_vision={
        "depth": 32,
        "hidden_size": 1280,
        "num_heads": 16,
        "intermediate_size": 3420,
        "out_hidden_size": 3584,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
)
QWEN3_VL = Family(
    name="qwen3_vl",
    architecture="Qwen3VLForConditionalGeneration",
    tower=families.TOWERS["qwen3_vl"],
    processors=("Qwen3VLProcessor", "Qwen2VLImageProcessor", "Qwen3VLVideoProcessor"),
    patch_size=16,
    image_pixels=(65536, 16777216),
    video_pixels=(4096, 25165824),
    small_text=_rope([6, 5, 5], mrope_interleaved=True) | {"head_dim": 32},
    small_vision=_SMALL_TOWER | {"deepstack_visual_indexes": [0, 1, 3], "num_position_embeddings": 2304},
    real_vision={
        "depth": 27,
        "hidden_size": 1152,
        "num_heads": 16,
        "intermediate_size": 4304,
        "out_hidden_size": 4096,
        "deepstack_visual_indexes": [8, 16, 24],
    },
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    name="qwen3_vl_moe",
    architecture="Qwen3VLMoeForConditionalGeneration",
    # Every token goes to both experts, so that rounding cannot flip a routing decision.
    small_text=QWEN3_VL.small_text
    | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    real_vision=QWEN3_VL.real_vision | {"out_hidden_size": 2048},
)
GLM4V = Family(
    name="glm4v",
    architecture="Glm4vForConditionalGeneration",
    tower=families.TOWERS["glm4v"],
    processors=("Glm4vProcessor", "Glm4vImageProcessor", "Glm4vVideoProcessor"),
    patch_size=14,
    image_pixels=(12544, 9633792),
    video_pixels=(12544, 47040000),
    small_text=_rope([2, 3, 3], partial_rotary_factor=0.5),
    small_vision=_SMALL_TOWER | {"image_size": 336, "rms_norm_eps": 1e-5},
    real_vision={
        "depth": 24,
        "hidden_size": 1536,
        "num_heads": 12,
        "intermediate_size": 13696,
        "out_hidden_size": 4096,
    },
    image_mark="<|begin_of_image|><|image|><|end_of_image|>",
    video_mark="<|begin_of_video|><|video|><|end_of_video|>",
    processor=families.GLM,
    tokens=(
        ("image_start", "begin_of_image"),
        ("image_end", "end_of_image"),
        ("video_start", "begin_of_video"),
        ("video_end", "end_of_video"),
        ("image", "image"),
        ("video", "video"),
    ),
    has_a_row_per_frame=True,
    prepares_video_on_cpu=True,
)

FAMILIES = {family.name: family for family in (QWEN2_VL, QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE, GLM4V)}
TOWERS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v")  # Qwen3-VL-MoE shares Qwen3-VL's

QWEN3_5 = replace(
    QWEN3_VL,
    name="qwen3_5",
    architecture="Qwen3_5ForConditionalGeneration",
    small_text=_rope([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    small_vision=QWEN3_VL.small_vision | {"deepstack_visual_indexes": []},
)
_TWO_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
GLM46V = replace(
    GLM4V,
    name="glm46v",
    type_name="glm4v",
    processors=("Glm46VProcessor", "Glm46VImageProcessor", "Glm46VVideoProcessor"),
)
# Those that differ from a family in little that concerns us, and so get fewer tests.
RELATIVES = {
    family.name: family
    for family in (
        QWEN3_5,
        replace(
            QWEN3_5,
            name="qwen3_5_moe",
            architecture="Qwen3_5MoeForConditionalGeneration",
            small_text=QWEN3_5.small_text
            | _TWO_EXPERTS
            | {"num_experts": 2, "shared_expert_intermediate_size": 96},
        ),
        replace(
            GLM4V,
            name="glm4v_moe",
            architecture="Glm4vMoeForConditionalGeneration",
            small_text=GLM4V.small_text
            | _TWO_EXPERTS
            | {"n_routed_experts": 2, "head_dim": 32, "use_qk_norm": False},
        ),
        GLM46V,
        replace(
            GLM46V,
            name="glm_ocr",
            type_name=None,
            architecture="GlmOcrForConditionalGeneration",
            tower=families.TOWERS["glm_ocr"],
            # transformers makes the merger three times as wide as its output, and SGLang this wide.
            small_vision=GLM4V.small_vision | {"intermediate_size": 192},
            small_text=_rope([4, 6, 6]) | {"head_dim": 32},
        ),
    )
}


def family_named(name: str) -> Family:
    family = (FAMILIES | RELATIVES).get(name)
    if family is None:
        raise ValueError(f"unknown model family {name!r}; choose from {', '.join(FAMILIES | RELATIVES)}")
    return family
