"""Picks the family of a model."""

from transformers import ProcessorMixin

from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.models.base import ModelFamily
from sglang_vl_fastpath.processor.models.glm import Glm41, Glm46
from sglang_vl_fastpath.processor.models.qwen import Qwen2, Qwen3, Qwen25

# By the class of transformers' processor, which decides how a video is written into the prompt
_FAMILIES: dict[str, type[ModelFamily]] = {
    "Qwen2VLProcessor": Qwen2,
    "Qwen2_5_VLProcessor": Qwen2,
    "Qwen3VLProcessor": Qwen3,
    "Glm4vProcessor": Glm41,
    "Glm46VProcessor": Glm46,
}


def is_known(hf_processor: ProcessorMixin) -> bool:
    return type(hf_processor).__name__ in _FAMILIES


def family_for(hf_config: upstream.HfConfig, hf_processor: ProcessorMixin) -> ModelFamily:
    """Returns the family. As in stock, the model's type decides the positions, whatever its processor's
    class.
    """
    family = _FAMILIES[type(hf_processor).__name__]
    if family is Qwen2 and hf_config.model_type == "qwen2_5_vl":
        return Qwen25(hf_processor)
    return family(hf_processor)
