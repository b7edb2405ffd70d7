"""The models that the tests generate. `status` and the docs speak of these when no checkpoint is given."""

from sglang_vl_fastpath.common.families import GLM, QWEN, TOWERS, ProcessorFamily
from sglang_vl_fastpath.common.model import Model

_QWEN2 = ("Qwen2VLImageProcessor", "Qwen2VLVideoProcessor")
_QWEN3 = ("Qwen3VLProcessor", "Qwen2VLImageProcessor", "Qwen3VLVideoProcessor")
_GLM = ("Glm4vProcessor", "Glm4vImageProcessor", "Glm4vVideoProcessor")
_GLM46 = ("Glm46VProcessor", "Glm46VImageProcessor", "Glm46VVideoProcessor")


def _model(model_type: str, tower: str, processor: ProcessorFamily, parts: tuple[str, ...]) -> Model:
    family = TOWERS[tower]
    return Model(model_type, (family.model_class,), family.tower_class, processor.processor_class, parts)


KNOWN = {
    "Qwen2-VL": _model("qwen2_vl", "qwen2_vl", QWEN, ("Qwen2VLProcessor", *_QWEN2)),
    "Qwen2.5-VL": _model("qwen2_5_vl", "qwen2_5_vl", QWEN, ("Qwen2_5_VLProcessor", *_QWEN2)),
    "Qwen3-VL": _model("qwen3_vl", "qwen3_vl", QWEN, _QWEN3),
    "Qwen3-VL-MoE": _model("qwen3_vl_moe", "qwen3_vl", QWEN, _QWEN3),
    "Qwen3.5": _model("qwen3_5", "qwen3_vl", QWEN, _QWEN3),
    "Qwen3.5-MoE": _model("qwen3_5_moe", "qwen3_vl", QWEN, _QWEN3),
    "GLM-4.1V": _model("glm4v", "glm4v", GLM, _GLM),
    "GLM-4.5V": _model("glm4v_moe", "glm4v", GLM, _GLM),
    "GLM-4.6V": _model("glm4v", "glm4v", GLM, _GLM46),
    "GLM-OCR": _model("glm_ocr", "glm_ocr", GLM, _GLM46),
}
