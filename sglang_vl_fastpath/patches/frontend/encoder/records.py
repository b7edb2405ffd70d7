from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches.families import ALL_MODELS
from sglang_vl_fastpath.patches.naming import adapter, protocols

_PREPROCESSOR = "sglang.srt.disaggregation.encoder.preprocessor"
_RECEIVER = "sglang.srt.disaggregation.encoder.receiver"
_STAGES = ("qwen_corrections", "media_cache")
_STEPS = {
    "__init__": "setup:built",
    "_process_image_items": "pipeline:images",
    "_process_video_items": "pipeline:videos",
    "_flatten_and_load_images": "pipeline:load_images",
    "_flatten_and_load_videos": "pipeline:load_videos",
}

# No patch needs these, since other servers do without them. Each is on while a patch that it runs is.
ENCODER_PATCHES = (
    Patch(
        "encoder_pipeline",
        "exact",
        ALL_MODELS,
        why="An encoder server prepares media without SGLang's processor.",
        retire_when="its stages have gone",
        module=_PREPROCESSOR,
        wraps={
            f"{_PREPROCESSOR}:EncoderPreprocessor.{name}": adapter(f"frontend.encoder.{step}")
            for name, step in _STEPS.items()
        },
        # The cache takes their results apart, and the fixes change them.
        relies_on=tuple(f"{_PREPROCESSOR}:EncoderPreprocessor.{name}" for name in list(_STEPS)[1:]),
        reads=protocols("Preprocessor", "Context", "Stopping", "ImageLoader"),
        needs=_STAGES,
        uses=_STAGES,
        carries=_STAGES,
        is_internal=True,
        roles=("encoder",),
    ),
    Patch(
        "encoder_requests",
        "exact",
        ALL_MODELS,
        why="A language server sends an encoder each item, and nothing of the request around it.",
        retire_when="request_options has gone",
        module=_RECEIVER,
        wraps={
            f"{_RECEIVER}:MMReceiverBase._extract_url_data": adapter(
                "fixes.request_options:pass_to_an_encoder"
            )
        },
        reads=protocols("Receiver"),
        needs=("request_options",),
        carries=("request_options",),
        is_internal=True,
    ),
)
