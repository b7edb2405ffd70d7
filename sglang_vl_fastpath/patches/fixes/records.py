from sglang_vl_fastpath.patcher.records import Models, Patch, module_of
from sglang_vl_fastpath.patches.families import ALL_MODELS, PROCESSORS, QWEN, QWEN2_5_VL, QWEN3_VL, only
from sglang_vl_fastpath.patches.naming import BASE_PROCESSOR, adapter, protocols

_REQUESTS = "sglang.srt.managers.io_struct"
_EITHER = tuple(f"{family.prefix}_corrections" for family in PROCESSORS)
_QWEN2_5 = only(QWEN2_5_VL.text, lambda model: model.whole == "Qwen2_5_VLProcessor")
_QWEN3 = only(QWEN3_VL.text, lambda model: model.whole == "Qwen3VLProcessor")
# An encoder server never sees the prompt, and takes each frame of a list for a video.
_ROLES = dict.fromkeys(("image_tag", "expanded_ids", "frame_lists", "dropped_media"), ("http",)) | {
    "fallback_positions": ("scheduler",)
}


def _fix(name: str, models: Models, why: str, retire_when: str, needs: tuple[str, ...] = _EITHER) -> Patch:
    """The patches that it `needs` look for its fault, so that they can report it while the fix is off."""
    roles = _ROLES.get(name, ("http", "encoder"))
    return Patch(name, "fix", models, why, retire_when, module_of(BASE_PROCESSOR), needs=needs, roles=roles)


def _qwen_fix(name: str, models: Models, why: str, retire_when: str) -> Patch:
    return _fix(name, models, why, retire_when, ("qwen_corrections",))


FIX_PATCHES = (
    _qwen_fix(
        "video_time",
        _QWEN2_5,
        "Stock gives a video's frames the times of 24 frames a second, whatever it sampled.",
        "stock passes `video_metadata` for this model",
        # True times can pass the model's last position, which stops the server.
    )._replace(also_needs=(("qwen_checks",),)),
    _qwen_fix(
        "clear_background",
        QWEN.models,
        "Stock drops an image's transparency, so black text on a clear background is all black.",
        "stock lays transparent images on white",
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
        "Stock ignores a request's own `fps`, `max_frames` or `max_pixels`.",
        "stock follows these options for each item",
    )._replace(
        module=_REQUESTS,
        wraps={
            f"{_REQUESTS}:GenerateReqInput.__getitem__": adapter("fixes.request_options:pass_to_each_prompt")
        },
        reads=protocols("MediaTypes"),
    ),
    _fix(
        "long_videos",
        ALL_MODELS,
        "Stock refuses a clip whose sampled frames come to more than 1,280 MiB at their full size.",
        "stock streams video, and limits the bytes that it holds at once",
        ("qwen_video_stream", "glm_video_stream"),
    ),
    _qwen_fix(
        "qwen3_video_size",
        _QWEN3,
        "Stock resizes a video twice, first for another model's patches, and so makes it too small.",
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
    _qwen_fix(
        "frame_lists",
        _QWEN3,
        "Stock cannot take a video as a list or an array of frames.",
        "stock makes metadata for decoded frames",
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
