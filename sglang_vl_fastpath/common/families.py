"""What sets the model families apart: one record for each processor, and one for each tower."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from sglang_vl_fastpath.common.model import ELSEWHERE, Model
from sglang_vl_fastpath.common.naming import inside
from sglang_vl_fastpath.patcher.records import Models, Trait


class ProcessorFamily(NamedTuple):
    """The models that share one of SGLang's processors."""

    prefix: str  # of its patches' names
    models: Models
    processor: str  # SGLang's
    mrope_function: str
    mrope_why: str
    media_why: str
    stream_why: str
    # transformers' classes. The first kind hands the pixels on untouched.
    hf_processors: tuple[str, ...]
    image_processors: tuple[str, ...]
    video_processors: tuple[str, ...]
    marks: Mapping[str, tuple[str, str]]  # the tokens around an image's and a video's pad token
    video_step: str  # SGLang's function that samples and decodes one video
    reads: tuple[str, ...]  # the Protocols of what only this family uses

    @property
    def module(self) -> str:
        return self.processor.partition(":")[0]

    @property
    def processor_class(self) -> str:
        return self.processor.partition(":")[2]


class TowerFamily(NamedTuple):
    """The models that share a tower. Its flow is in `towers/<name>.py`."""

    name: str  # of SGLang's module under `models`, and the start of its patches' names
    models: Models
    model_class: str  # others inherit it
    tower_class: str
    block_class: str
    has_rms_norm: bool
    # What its patches take over beyond the usual, and what else its layout relies on
    layout: tuple[str, ...] = ()
    norm: tuple[str, ...] = ()
    pos_embed: tuple[str, ...] = ()
    activation: tuple[str, ...] = ()
    relies_on: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    traits: Mapping[str, Trait] = MappingProxyType({})
    base: str | None = None  # the family from which its model and its tower inherit

    @property
    def module(self) -> str:
        return f"sglang.srt.models.{self.name}"

    @property
    def definer(self) -> "TowerFamily":
        """The family whose classes define the methods that this one's do not."""
        return TOWERS[self.base] if self.base else self


def only(text: str, serves: Callable[[Model], object]) -> Models:
    return Models(text, lambda model: None if serves(model) else f"{ELSEWHERE}{text}")


def _with_tower(text: str, tower_class: str) -> Models:
    return only(text, lambda model: model.tower == tower_class)


def _why_no_tower(model: Model) -> str | None:
    if tower_of(model):
        return None
    return f"its tower, {model.tower}, has code of its own" if model.tower else f"{ELSEWHERE}{_ALL}"


def _why_unknown_processor(model: Model) -> str | None:
    if model.processor is None or model.hf_processor in (*HF_PROCESSORS, None):
        return None if model.processor else f"{ELSEWHERE}{_ALL}"
    return f"its processor, {model.hf_processor}, is not one that we know"


def both(models: Models, *more: Callable[[Model], str | None]) -> Models:
    """Those of `models` against which none of `more` has a reason."""
    return Models(
        models.text, lambda model: next(filter(None, (one(model) for one in (models.why_not, *more))), None)
    )


_QWENS = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL(-MoE), Qwen3.5"
_GLMS = "GLM-4.1V, GLM-4.5V, GLM-4.6V"
_ALL = f"{_QWENS}, {_GLMS}, GLM-OCR"
ALL_MODELS = Models(_ALL)  # unless the patches that it needs serve fewer
KNOWN_TOWERS = Models(_ALL, _why_no_tower)
KNOWN_PROCESSORS = Models(_ALL, _why_unknown_processor)
QWEN2_VL = _with_tower("Qwen2-VL", "Qwen2VisionTransformer")
QWEN2_5_VL = _with_tower("Qwen2.5-VL", "Qwen2_5_VisionTransformer")
QWEN3_VL = _with_tower("Qwen3-VL(-MoE), Qwen3.5", "Qwen3VLMoeVisionModel")

_QWEN_MODULE = "sglang.srt.multimodal.processors.qwen_vl"
QWEN = ProcessorFamily(
    prefix="qwen",
    models=only(_QWENS, lambda model: model.processor == "QwenVLImageProcessor"),
    processor=f"{_QWEN_MODULE}:QwenVLImageProcessor",
    mrope_function="get_rope_index",
    mrope_why="Stock makes many small torch calls on the event loop, and is quadratic for Qwen3 video.",
    media_why="Stock decodes video on the event loop, and with one worker runs its processor there too.",
    stream_why="On a CPU, stock resizes a float32 copy of the whole clip.",
    hf_processors=("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"),
    image_processors=("transformers.models.qwen2_vl.image_processing_qwen2_vl:Qwen2VLImageProcessor",),
    video_processors=(
        "transformers.models.qwen2_vl.video_processing_qwen2_vl:Qwen2VLVideoProcessor",
        "transformers.models.qwen3_vl.video_processing_qwen3_vl:Qwen3VLVideoProcessor",
    ),
    marks=dict.fromkeys(("image", "video"), ("<|vision_start|>", "<|vision_end|>")),
    video_step="preprocess_video",
    reads=("QwenModule", "QwenProcessor", "Artifacts"),
)
GLM = ProcessorFamily(
    prefix="glm",
    models=only(f"{_GLMS}, GLM-OCR", lambda model: model.processor == "Glm4vImageProcessor"),
    processor="sglang.srt.multimodal.processors.glm4v:Glm4vImageProcessor",
    mrope_function="get_rope_index_glm4v",
    mrope_why="Stock loops over every token in Python, on the event loop.",
    media_why="With one worker, as on CUDA, stock runs a video's processor on the event loop.",
    stream_why="Stock holds up to three full-size copies of the clip.",
    hf_processors=("Glm4vProcessor", "Glm46VProcessor"),
    image_processors=(
        "transformers.models.glm4v.image_processing_glm4v:Glm4vImageProcessor",
        "transformers.models.glm46v.image_processing_glm46v:Glm46VImageProcessor",
    ),
    video_processors=(
        "transformers.models.glm4v.video_processing_glm4v:Glm4vVideoProcessor",
        "transformers.models.glm46v.video_processing_glm46v:Glm46VVideoProcessor",
    ),
    video_step="glm_sample_and_decode_sync",
    reads=("GlmModule",),
    marks={kind: (f"<|begin_of_{kind}|>", f"<|end_of_{kind}|>") for kind in ("image", "video")},
)
PROCESSORS = (QWEN, GLM)
HF_PROCESSORS = {name: family for family in PROCESSORS for name in family.hf_processors}

_UTILS = "sglang.srt.models.utils"
_COORDINATES = inside(_UTILS, "merge_block_positions", "RotaryPosMixin.rot_pos_ids")
_ROTARY_TABLE = "sglang.srt.layers.rotary_embedding.base:RotaryEmbedding.get_cos_sin"
_QWEN2_5_FORWARD = "sglang.srt.models.qwen2_5_vl:Qwen2_5_VisionTransformer.forward"
_QWEN3_FORWARD = "sglang.srt.models.qwen3_vl:Qwen3VLMoeVisionModel.forward"
TOWERS = {
    family.name: family
    for family in (
        TowerFamily(
            "qwen2_vl",
            QWEN2_VL,
            "Qwen2VLForConditionalGeneration",
            "Qwen2VisionTransformer",
            "Qwen2VisionBlock",
            has_rms_norm=False,
            layout=(f"{_UTILS}:compute_cu_seqlens_from_grid_numpy",),
            activation=inside(
                "sglang.srt.models.qwen2_vl", "Qwen2VisionMLP.forward", "QuickGELU.forward_native"
            ),
            relies_on=("sglang.srt.models.qwen2_vl:Qwen2VisionRotaryEmbedding",),
        ),
        TowerFamily(
            "qwen2_5_vl",
            QWEN2_5_VL,
            "Qwen2_5_VLForConditionalGeneration",
            "Qwen2_5_VisionTransformer",
            "Qwen2_5_VisionBlock",
            has_rms_norm=True,
            layout=(
                *_COORDINATES,
                *inside(_UTILS, "vision_position_ids", "vision_window_index", "permute_inv"),
                "sglang.srt.models.qwen2_5_vl:Qwen2_5_VisionTransformer.get_window_index",
            ),
            relies_on=("sglang.srt.models.qwen2_5_vl:Qwen2_5_VisionRotaryEmbedding",),
            traits={
                "attention_spans_video": Trait(_QWEN2_5_FORWARD, "repeat_interleave", is_an_absence=True)
            },
        ),
        TowerFamily(
            "qwen3_vl",
            QWEN3_VL,
            "Qwen3VLForConditionalGeneration",
            "Qwen3VLMoeVisionModel",
            "Qwen3_VisionBlock",
            has_rms_norm=False,
            layout=_COORDINATES,
            pos_embed=(
                *inside(
                    "sglang.srt.models.qwen3_vl",
                    "Qwen3VLMoeVisionModel.fast_pos_embed_interpolate_from_list",
                    "Qwen3VLMoeVisionModel.fast_pos_embed_interpolate_vectorized",
                ),
                "sglang.srt.layers.vocab_parallel_embedding:VocabParallelEmbedding.forward",
            ),
            activation=inside(
                "sglang.srt.models.qwen3_vl", "Qwen3_VisionMLP.forward", "ColumnParallelLinear.forward"
            ),
            # Attention widens half-width rotary tables; we hand it the wide ones.
            relies_on=(_ROTARY_TABLE, "sglang.srt.layers.attention.vision:VisionAttention#cos"),
            reads=("Qwen3Tower",),
            traits={"sdpa_takes_host_lengths": Trait(_QWEN3_FORWARD, "actual_seq_lengths_cpu")},
        ),
        TowerFamily(
            "glm4v",
            _with_tower(_GLMS, "Glm4vVisionModel"),
            "Glm4vForConditionalGeneration",
            "Glm4vVisionModel",
            "Glm4vVisionBlock",
            has_rms_norm=True,
            norm=("sglang.srt.models.glm4v:Glm4vRMSNorm.forward",),
            pos_embed=("sglang.srt.models.glm4v:Glm4vVisionEmbeddings.forward",),
            relies_on=(_ROTARY_TABLE,),
        ),
        TowerFamily(
            "glm_ocr",
            _with_tower("GLM-OCR", "GlmOcrVisionModel"),
            "GlmOcrForConditionalGeneration",
            "GlmOcrVisionModel",
            "GlmOcrVisionBlock",
            has_rms_norm=True,
            relies_on=(_ROTARY_TABLE,),
            base="glm4v",
        ),
    )
}
# The way from the scheduler to the method in which Qwen3-VL gathers the pixels that its rank encodes
QWEN3_GATHERING = (
    "get_image_feature",
    "get_video_feature",
    "_get_visual_feature",
    "_materialize_visual_items",
)


def inherits_unchanged(method: object, family: TowerFamily, names: Sequence[str]) -> bool:
    """Whether `method` belongs to a model that has it, and all of these, from the family's own class."""
    model = getattr(method, "__self__", None)
    base = next((base for base in type(model).__mro__ if base.__name__ == family.model_class), None)
    own = [getattr(base, name, None) for name in names]
    found = [getattr(getattr(model, name, None), "__func__", None) for name in names]
    return base is not None and found == own and getattr(method, "__func__", None) in own


def tower_of(model: Model) -> TowerFamily | None:
    return next((family for family in TOWERS.values() if family.tower_class == model.tower), None)


def is_our_model(classes: Iterable[str]) -> bool:
    """Whether a model with these bases encodes its items as one of our families does."""
    return not {family.model_class for family in TOWERS.values()}.isdisjoint(classes)
