"""Patches of the media preparation in the HTTP process."""

from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches.families import (
    BASE_PROCESSOR,
    GLM,
    GLM_PROCESSOR,
    QWEN,
    QWEN_PROCESSOR,
    adapter,
    inside,
)

_QWEN = f"{QWEN_PROCESSOR}:QwenVLImageProcessor"
_GLM = f"{GLM_PROCESSOR}:Glm4vImageProcessor"
_BASE = f"{BASE_PROCESSOR}:BaseMultimodalProcessor"
_MIXIN = "sglang.srt.multimodal.multimodal_processor_mixin:MultimodalProcessorMixin"
_READER = "sglang.srt.utils.video_decoder:VideoDecoderWrapper"
_DECODING = (f"{_READER}.get_frames_as_tensor", f"{_READER}._parallel_decode")
_READER_STATE = (f"{_READER}.__init__", f"{_READER}.close", f"{_READER}._check_batch_size")
_BACKEND = "transformers.image_processing_backends:TorchvisionBackend"
_GLM_VIDEO = "transformers.models.glm4v.video_processing_glm4v:Glm4vVideoProcessor"
_TRANSPORT = "sglang.srt.managers.mm_utils"
_CHOICE = "sglang.srt.managers.multimodal_processor:get_mm_processor"
_MANAGER = "sglang.srt.managers.tokenizer_manager"


def _off_loop(name: str, models: str, processor: str, why: str, more: dict[str, str]) -> Patch:
    return Patch(
        name,
        "exact",
        models,
        why,
        retire_when="stock prepares all media in threads, and bounds the videos in flight",
        modules=(processor.partition(":")[0],),
        replaces={
            _CHOICE: adapter("frontend.event_loop:get_mm_processor"),
            f"{processor}.process_mm_data_async": adapter("frontend.event_loop:process_mm_data_async"),
            f"{processor}.load_mm_data": adapter("frontend.event_loop:load_mm_data"),
            f"{processor}.process_and_combine_mm_data_async": adapter(
                "frontend.event_loop:combine_in_a_worker"
            ),
            f"{processor}.process_and_combine_mm_data": adapter("frontend.event_loop:combine"),
            f"{processor}._temporary_fast_processor_cuda_pool": adapter("frontend.event_loop:cuda_pool"),
            **more,
        },
        takes_over=(f"{_BASE}.process_and_combine_mm_data_async",),
        relies_on=(
            "sglang.srt.multimodal.processors.executor:MultimodalProcessorExecutor.run",
            f"{_BASE}._worker_task_setup",
            f"{_BASE}._fast_image_processor_device",
        ),
        subject=processor,
    )


def _pixels(name: str, models: str, callers: tuple[str, ...], image: str, videos: tuple[str, ...]) -> Patch:
    return Patch(
        name,
        "exact",
        models,
        why="Stock turns pixels into patches through several float32 copies.",
        retire_when="transformers normalises and reorders in one pass",
        modules=(callers[0].partition(":")[0],),
        replaces={
            f"{image}._preprocess_image_like_inputs": adapter("frontend.pixels:images"),
            **{f"{video}._preprocess": adapter("frontend.pixels:videos") for video in videos},
            f"{image}.__init__": adapter("frontend.pixels:built_in_an_encoder"),
            _CHOICE: adapter("frontend.pixels:get_mm_processor"),
            **dict.fromkeys(callers, adapter("frontend.pixels:with_sent_dtype")),
        },
        takes_over=(
            f"{image}._preprocess",
            *(f"{kind}.{method}" for kind in (image, *videos) for method in ("resize", "patchify")),
            *(
                f"{_BACKEND}.{method}"
                for method in ("process_image", "rescale_and_normalize", "normalize", "resize")
            ),
            *inside(
                "transformers.image_processing_utils",
                "BaseImageProcessor._preprocess_image_like_inputs",
                "BaseImageProcessor._prepare_image_like_inputs",
            ),
        ),
        relies_on=(
            f"{_BASE}._call_processor",
            f"{_MIXIN}._cast_pixel_values",
            f"{_MIXIN}._move_processor_output_to_cpu",
            "sglang.srt.multimodal.exact_gpu_image_preprocess:_preprocess",
        ),
        subject=callers[0].rpartition(".")[0],
    )


MEDIA_PATCHES = (
    _off_loop(
        "qwen_media",
        QWEN,
        _QWEN,
        "Stock decodes video on the event loop, and with one worker runs the video's processor there too.",
        {f"{QWEN_PROCESSOR}:preprocess_video": adapter("frontend.qwen_video:preprocess_video")},
    ),
    _off_loop(
        "glm_media",
        GLM,
        _GLM,
        "With one worker, as on CUDA, stock runs a video's processor on the event loop.",
        {},
    ),
    Patch(
        "disconnects",
        "exact",
        f"{QWEN}, {GLM}",
        why="Stock goes on preparing a video whose client has gone. Works with the `_media` patches.",
        retire_when="stock watches for a disconnect while it prepares media",
        modules=(_MANAGER,),
        replaces={f"{_MANAGER}:TokenizerManager._init_req_state": adapter("frontend.event_loop:note_client")},
    ),
    Patch(
        "early_hash",
        "exact",
        f"{QWEN}, {GLM}",
        why="Every rank's scheduler stops to hash a video's features. Works with the `_media` patches.",
        retire_when="SGLANG_MM_PRECOMPUTE_HASH is on by default",
        modules=(BASE_PROCESSOR,),
        relies_on=(
            f"{_BASE}.finalize_cache_identities",
            f"{_BASE}._postprocess_mm_items_before_transport",
            *(
                f"sglang.srt.managers.{home}:MultimodalDataItem.set_pad_value"
                for home in ("req_types", "schedule_batch")
            ),
        ),
    ),
    Patch(
        "qwen_video_stream",
        "exact",
        QWEN,
        why="On a CPU, stock resizes a float32 copy of the whole clip.",
        retire_when="stock decodes and resizes in chunks",
        modules=(QWEN_PROCESSOR,),
        takes_over=(
            *inside(
                "sglang.srt.multimodal.qwen_vl_media_processing",
                "preprocess_video_sync",
                "_decode_frames",
                "_resize_frames",
            ),
            *_DECODING,
        ),
        relies_on=(f"{QWEN_PROCESSOR}:preprocess_video", *_READER_STATE),
        needs="qwen_media",
    ),
    Patch(
        "glm_video_stream",
        "exact",
        GLM,
        why="Stock holds up to three full-size copies of the clip.",
        retire_when="stock decodes and resizes in chunks",
        modules=(GLM_PROCESSOR,),
        replaces={
            f"{GLM_PROCESSOR}:glm_sample_and_decode_sync": adapter("frontend.glm_video:sample_and_decode")
        },
        takes_over=(
            *inside(GLM_PROCESSOR, "glm_decode_frames_at", "_resize_frames_to_max_tokens"),
            *_DECODING,
            f"{_GLM_VIDEO}.resize",
        ),
        relies_on=(f"{_GLM}.process_mm_data_async", f"{_GLM_VIDEO}._preprocess", *_READER_STATE),
    ),
    _pixels(
        "qwen_pixels",
        QWEN,
        (f"{_QWEN}._call_processor", f"{_QWEN}._run_image_processor"),
        "transformers.models.qwen2_vl.image_processing_qwen2_vl:Qwen2VLImageProcessor",
        (
            "transformers.models.qwen2_vl.video_processing_qwen2_vl:Qwen2VLVideoProcessor",
            "transformers.models.qwen3_vl.video_processing_qwen3_vl:Qwen3VLVideoProcessor",
        ),
    ),
    _pixels(
        "glm_pixels",
        GLM,
        (f"{_GLM}._call_processor",),
        "transformers.models.glm4v.image_processing_glm4v:Glm4vImageProcessor",
        (_GLM_VIDEO,),
    ),
    Patch(
        "shared_memory",
        "exact",
        "all that send media to the scheduler",
        why="Stock copies features through a fresh mapping, one page fault at a time, on the event loop.",
        retire_when="stock writes to the segment, or preprocesses into it",
        modules=(_TRANSPORT,),
        replaces={f"{_TRANSPORT}:ShmPointerMMData.__init__": adapter("frontend.transport:share")},
        takes_over=(f"{_TRANSPORT}:ShmPointerMMData._create_posix_segment",),
        relies_on=(f"{_TRANSPORT}:ShmPointerMMData",),
    ),
)
