"""The fixes that act in the processor. Each is a branch or a field of an item's plan, or of the prompt."""

from sglang_vl_fastpath.common.families import ALL_MODELS, GLM, QWEN, QWEN2_5_VL, QWEN2_VL, QWEN3_VL, only
from sglang_vl_fastpath.patcher.records import Hook, Models, Patch
from sglang_vl_fastpath.processor.hooks.patches import (
    ANY_PROCESSOR,
    CHOICE,
    MANAGER,
    PREPARING_ROLES,
    hook_adapter,
    protocols,
)

_REQUESTS = "sglang.srt.managers.io_struct"
_HTTP = "sglang.srt.entrypoints.http_server"
_OPENAI = "sglang.srt.entrypoints.openai.serving_base"
_ENGINE = "sglang.srt.entrypoints.engine"
_PREPROCESSOR = "sglang.srt.disaggregation.encoder.preprocessor"
_RECEIVER = "sglang.srt.disaggregation.encoder.receiver"
_QWEN2_5 = only(QWEN2_5_VL.text, lambda model: model.type == "qwen2_5_vl")
_QWEN2 = only(
    f"{QWEN2_VL}, {QWEN2_5_VL}",
    lambda model: model.hf_processor in ("Qwen2VLProcessor", "Qwen2_5_VLProcessor"),
)
_QWEN3 = only(QWEN3_VL.text, lambda model: model.hf_processor == "Qwen3VLProcessor")
_TIMED = only(
    f"{QWEN3_VL}, {GLM.models}", lambda model: model.hf_processor in ("Qwen3VLProcessor", *GLM.hf_processors)
)
# An encoder server never sees the prompt.
_ROLES = dict.fromkeys(("image_tag", "expanded_ids", "own_ids", "dropped_media"), ("http",)) | {
    "fallback_positions": ("scheduler",)
}


def _fix(
    name: str, models: Models, why: str, retire_when: str, needs: tuple[str, ...] = ANY_PROCESSOR
) -> Patch:
    return Patch(
        name, "fix", models, why, retire_when, CHOICE, needs=needs, roles=_ROLES.get(name, PREPARING_ROLES)
    )


def _qwen_fix(name: str, models: Models, why: str, retire_when: str) -> Patch:
    return _fix(name, models, why, retire_when, ("qwen_processor",))


FIX_PATCHES = (
    _qwen_fix(
        "video_time",
        _QWEN2_5,
        "Stock gives a video's frames the times of 24 frames a second, whatever it sampled.",
        "stock passes `video_metadata` for this model",
        # True times can pass the model's last position, which stops the server.
    )._replace(also_needs=(("qwen_checks",), ("position_limit",))),
    _qwen_fix(
        "qwen2_video_frames",
        _QWEN2,
        "Stock truncates the numbers of a video's frames, and resizes them bilinearly.",
        "stock samples and resizes as qwen-vl-utils does",
    ),
    _fix(
        "clear_background",
        ALL_MODELS,
        "Stock turns text on a clear background into a blank page: black text on Qwen, and white on GLM.",
        "stock lays transparent images on a background that hides nothing",
    ),
    _fix(
        "deep_grey",
        ALL_MODELS,
        "Stock clips 16-bit grey images, which leaves them nearly all white.",
        "stock or Pillow scales 16-bit grey",
    ),
    _fix(
        "request_options",
        ALL_MODELS,
        "Stock ignores a request's own limits on its media, such as `fps` and `max_pixels`.",
        "stock follows these options for each item",
    ),
    _fix(
        "long_videos",
        ALL_MODELS,
        "Stock refuses a clip whose sampled frames come to more than 1,280 MiB at their full size.",
        "stock streams video, and limits the bytes that it holds at once",
        ("qwen_video_stream", "glm_video_stream"),
    )._replace(also_needs=(ANY_PROCESSOR,)),
    _qwen_fix(
        "qwen3_video_size",
        _QWEN3,
        "Stock resizes a video twice, first for another model's patches, and so misses its makers' size.",
        "stock calls `preprocess_qwen3_vl_video_sync` for these models",
    ),
    _qwen_fix(
        "thin_videos",
        QWEN.models,
        "Stock rounds the short side of a very thin video down to nothing.",
        "stock's `smart_resize` keeps each side at one patch or more",
    ),
    _qwen_fix(
        "image_tag",
        QWEN.models,
        "Stock takes `<image>` in a user's text for a placeholder, and drops an image that it stands for.",
        "stock counts the tag only where the model's own placeholders fall short",
    ),
    _fix(
        "expanded_ids",
        ALL_MODELS,
        "Stock refuses a prompt whose pad tokens are already expanded.",
        "stock takes expanded prompts beside raw media",
    ),
    _fix(
        "own_ids",
        ALL_MODELS,
        "Stock decodes a prompt of ids and tokenises it again, which may give other ids.",
        "stock expands the pad tokens in the client's own ids, for videos and on GLM too",
    ),
    _fix(
        "trimmed_videos",
        ALL_MODELS,
        "Stock takes an MKV file that was trimmed without encoding to last for ages.",
        "torchcodec leaves out packets that have no time",
    ),
    _fix(
        "frame_lists",
        ALL_MODELS,
        "Stock refuses most videos that arrive as frames, and garbles those beside a file.",
        "stock loads a list of frames, and makes metadata for it",
    ),
    _fix(
        "frame_order",
        ALL_MODELS,
        "Stock seeks to the wrong frames where MPEG-TS, MPEG-PS or AVI has B-frames.",
        "torchcodec seeks exactly in these containers",
    ),
    _fix(
        "frame_times",
        _TIMED,
        "Stock states wrong times for the frames of a clip whose rate varies.",
        "stock passes each frame's own time",
    ),
    _qwen_fix(
        "single_frame",
        QWEN.models,
        "Stock refuses a video that has one frame.",
        "stock repeats a single frame",
    ),
    _fix(
        "short_videos",
        GLM.models,
        "Stock refuses a clip that is too short for its sampler to take a frame.",
        "stock takes at least one time step",
        ("glm_processor",),
    ),
    _fix(
        "mirrored_videos",
        ALL_MODELS,
        "Stock leaves a video mirrored or upside down if its file asks a player to mirror it.",
        "torchcodec follows the whole display matrix",
    ),
    _fix(
        "pixel_shape",
        ALL_MODELS,
        "Stock takes every pixel to be square, and so squashes a DVD or a fax.",
        "stock sizes media by its displayed shape",
    ),
    _fix(
        "upright_photos",
        ALL_MODELS,
        "Stock leaves a photo on its side if another tag is malformed. On Qwen, SGLang 0.5 always does.",
        "stock reads the orientation alone",
    ),
    _fix(
        "tiff_pages",
        ALL_MODELS,
        "Stock answers about the first picture in a TIFF, and leaves its other pages out.",
        "stock serves each page of a scan",
    ),
    _fix(
        "loose_base64",
        ALL_MODELS,
        "Stock refuses base64 with line breaks or without padding, and a data URL whose type has a comma.",
        "stock reads a data URL as a browser does",
    ),
    _fix(
        "animated_webp",
        ALL_MODELS,
        "Stock refuses an animated WebP as a video, and takes a GIF.",
        "the FFmpeg that SGLang uses decodes it",
    ),
    _fix(
        "heic_photos",
        ALL_MODELS,
        "Stock refuses an iPhone's photo without naming its format, on SGLang 0.5 even beside pillow-heif.",
        "Pillow reads HEIC",
    ),
    _fix(
        "glm_server_limits",
        GLM.models,
        "Stock fails on all media if `--mm-process-config` has `max_pixels` or its like.",
        "stock translates these limits for GLM's processor",
        ("glm_processor",),
    ),
    _fix(
        "dropped_media",
        ALL_MODELS,
        "Stock leaves out media that has no placeholder, and answers all the same.",
        "stock refuses more media than placeholders",
    ),
    _fix(
        "fallback_positions",
        ALL_MODELS,
        "The positions that the scheduler works out for itself differ from those of the HTTP process.",
        "stock's `compute_mrope_positions` uses the timing, every grid and the unpadded ids",
    ),
)


# No patch needs these, since some servers do without them. Each is on while a patch that it carries is.
CARRIERS = (
    Patch(
        "batch_rows",
        "exact",
        ALL_MODELS,
        why="SGLang tells its processor neither a batch's options nor which row it prepares.",
        retire_when="request_options and the checks have gone",
        module=_REQUESTS,
        hook=Hook(
            wraps={
                f"{_REQUESTS}:{name}.__getitem__": hook_adapter("batches:get_row")
                for name in ("GenerateReqInput", "EmbeddingReqInput")
            },
        ),
        needs=ANY_PROCESSOR,
        uses=("request_options",),
        carries=("request_options",),
        is_internal=True,
    ),
    Patch(
        "request_bodies",
        "exact",
        ALL_MODELS,
        why="SGLang's routes drop the options, the parts and the salts that they do not know.",
        retire_when="every route follows or refuses all that a body has",
        module=_HTTP,
        hook=Hook(
            wraps={
                f"{_HTTP}:ORJSONRequest.json": hook_adapter("routes:parse_body"),
                f"{MANAGER}:TokenizerManager.generate_request": hook_adapter("routes:generate_request"),
            },
            reads=protocols("Body", "Http", "Generating"),
        ),
        needs=ANY_PROCESSOR,
        uses=("request_options", "dropped_media", "reply_details"),
        carries=("request_options", "dropped_media"),
        is_internal=True,
    ),
    Patch(
        "reply_details",
        "exact",
        ALL_MODELS,
        why="The replies of OpenAI's routes have no place for what the model saw.",
        retire_when="stock returns media details",
        module=_OPENAI,
        hook=Hook(
            wraps={f"{_OPENAI}:OpenAIServingBase.handle_request": hook_adapter("routes:handle_request")},
            reads=protocols("OpenAiRoute"),
        ),
        needs=ANY_PROCESSOR,
        is_internal=True,
    ),
    Patch(
        "engine_options",
        "exact",
        ALL_MODELS,
        why="`sglang.Engine` has no argument for a request's options.",
        retire_when="its methods take `mm_processor_kwargs`",
        module=_ENGINE,
        hook=Hook(
            wraps={
                f"{_ENGINE}:Engine.{prefix}{name}": hook_adapter(f"engine:{prefix}call")
                for prefix in ("", "async_")
                for name in ("generate", "encode")
            },
            reads=protocols("Engine"),
        ),
        needs=ANY_PROCESSOR,
        uses=("request_bodies",),
        is_internal=True,
    ),
    Patch(
        "encoder_pipeline",
        "exact",
        ALL_MODELS,
        why="An encoder server prepares media without SGLang's processor.",
        retire_when="our processor has gone",
        module=_PREPROCESSOR,
        hook=Hook(
            wraps={
                f"{_PREPROCESSOR}:EncoderPreprocessor.{name}": hook_adapter(f"encoder:{step}")
                for name, step in (
                    ("__init__", "init_preprocessor"),
                    ("_process_image_items", "process_images"),
                    ("_process_video_items", "process_videos"),
                )
            },
            reads=protocols("Preprocessor"),
        ),
        uses=("qwen_processor",),
        needs=("qwen_processor",),
        carries=("qwen_processor",),
        is_internal=True,
        roles=("encoder",),
    ),
    Patch(
        "encoder_requests",
        "exact",
        ALL_MODELS,
        why="A language server sends an encoder each item, and nothing of the request around it.",
        retire_when="request_options and media_cache have gone",
        module=_RECEIVER,
        hook=Hook(
            wraps={
                f"{_RECEIVER}:MMReceiverBase._extract_url_data": hook_adapter(
                    "encoder_requests:extract_items"
                )
            },
            reads=protocols("Receiver"),
        ),
        needs=("request_options", "media_cache"),
        uses=("request_options", "media_cache"),
        carries=("request_options",),
        is_internal=True,
    ),
)
