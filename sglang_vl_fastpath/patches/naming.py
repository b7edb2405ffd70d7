"""Short ways to write a record's names. Records name code and do not import it, so they load no torch."""


def inside(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names)


def adapter(name: str) -> str:
    return f"sglang_vl_fastpath.patches.{name}"


def protocols(*names: str) -> tuple[str, ...]:
    return inside("sglang_vl_fastpath.patches.upstream", *names)


BASE_PROCESSOR = "sglang.srt.multimodal.processors.base_processor:BaseMultimodalProcessor"
MANAGER = "sglang.srt.managers.tokenizer_manager"
TRANSPORT = "sglang.srt.managers.mm_utils"
# Each is followed to its definition, which is in another module in each release line.
LOAD_IMAGE = "sglang.srt.multimodal.media_artifacts.base:load_image"
LOAD_VIDEO = "sglang.srt.disaggregation.encoder.preprocessor:load_video"
DETERMINISM = protocols("Context", "Execution", "Determinism")
