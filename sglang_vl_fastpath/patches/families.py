"""The records of the patches. `status`, the docs' table and the recorded digests all come from these."""


def inside(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names)


def adapter(name: str) -> str:
    return f"sglang_vl_fastpath.patches.{name}"


QWEN = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL(-MoE), Qwen3.5"
GLM = "GLM-4.1V, GLM-4.5V"
QWEN_PROCESSOR = "sglang.srt.multimodal.processors.qwen_vl"
GLM_PROCESSOR = "sglang.srt.multimodal.processors.glm4v"
BASE_PROCESSOR = "sglang.srt.multimodal.processors.base_processor"
