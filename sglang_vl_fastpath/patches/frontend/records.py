from sglang_vl_fastpath.patcher.records import Models, Patch, module_of
from sglang_vl_fastpath.patches.families import (
    ALL_MODELS,
    GLM,
    KNOWN_PROCESSORS,
    PROCESSORS,
    QWEN,
    THREADED,
    ProcessorFamily,
    both,
    only,
)
from sglang_vl_fastpath.patches.frontend.cache.record import MEDIA_CACHE
from sglang_vl_fastpath.patches.model import Model
from sglang_vl_fastpath.patches.naming import (
    BASE_PROCESSOR,
    LOAD_IMAGE,
    MANAGER,
    TRANSPORT,
    adapter,
    inside,
    protocols,
)

_BASE_MODULE = module_of(BASE_PROCESSOR)
_MIXIN = "sglang.srt.multimodal.multimodal_processor_mixin:MultimodalProcessorMixin"
_READER = "sglang.srt.utils.video_decoder:VideoDecoderWrapper"
_DECODING = (f"{_READER}.get_frames_as_tensor", f"{_READER}._parallel_decode")
_BACKEND = "transformers.image_processing_backends:TorchvisionBackend"
_CHOICE = "sglang.srt.managers.multimodal_processor:get_mm_processor"
_MEDIA = tuple(f"{family.prefix}_media" for family in PROCESSORS)
_PIPELINES = tuple(f"{family.prefix}_pipeline" for family in PROCESSORS)
_PREPARING = ("http", "encoder")
_DISCARDING = ("Items", "CudaIpc", "IpcPool")
_STREAM_READS = protocols("Decoding", "Reader")
_STREAM_TRAITS = {"limits_decoded_bytes": protocols("LimitedReader", "DecodingBudget")}


def _here(name: str) -> str:
    return adapter(f"frontend.{name}")


def _shared_wrappers(name: str, models: Models, module: str) -> Patch:
    why = "Each of SGLang's functions has one wrapper of ours, however many stages run in it."
    return Patch(
        name,
        "exact",
        models,
        why,
        "its stages have gone",
        module,
        is_internal=True,
        roles=(*_PREPARING, "scheduler"),
    )


def _pipeline(family: ProcessorFamily) -> Patch:
    processor = family.processor
    short_way = [f"{processor}.prepare_artifact_batch"] * family.has_image_cache
    return _shared_wrappers(f"{family.prefix}_pipeline", family.models, family.module)._replace(
        wraps={
            f"{processor}.process_mm_data_async": _here("pipeline:request"),
            f"{processor}.load_mm_data": _here("pipeline:load"),
            f"{processor}.process_and_combine_mm_data_async": _here("pipeline:choose_a_thread"),
            f"{processor}.process_and_combine_mm_data": _here("pipeline:combine"),
            f"{processor}._prepare_mm_items_for_transport": _here("pipeline:for_transport"),
            **family.video_wraps,
            **dict.fromkeys(short_way, _here("pipeline:resize_images")),
        },
        reads=protocols(
            *(f"Served@{processor}", f"Stepping@{processor}", "Placement", "Loader", "Loaded", "Output"),
            *("Request", *family.video_reads, *[f"ArtifactMaker@{processor}"] * family.has_image_cache),
        ),
        needs=("processor_setup",),
        subject=processor,
    )


def _corrections(family: ProcessorFamily) -> Patch:
    """What the checks and the fixes have in common."""
    processor = family.processor
    models = both(family.models, KNOWN_PROCESSORS.why_not)
    return _shared_wrappers(f"{family.prefix}_corrections", models, family.module)._replace(
        wraps={
            f"{processor}.compute_mrope_positions": adapter(f"fixes.fallback_positions:{family.prefix}"),
            **family.check_wraps,
        },
        # The fixes change what it is given, and read what it returns.
        relies_on=(
            f"{processor}.process_mm_data_async",
            f"{processor}.compute_mrope_positions",
            *family.check_relies_on,
        ),
        reads=protocols(
            f"Checked@{processor}",
            "Item",
            "Positions",
            "Kinds",
            "Decoding",
            "Reader",
            *_DISCARDING,
            *family.check_reads,
        ),
        traits={**family.check_traits, **_STREAM_TRAITS},
        needs=(f"{family.prefix}_pipeline",),
        also_needs=(("image_loading",),),
    )


def _media(family: ProcessorFamily) -> Patch:
    processor = family.processor
    return Patch(
        f"{family.prefix}_media",
        "exact",
        both(family.models, THREADED.why_not),
        family.media_why,
        retire_when="stock prepares all media in threads, and bounds the videos in flight",
        module=family.module,
        wraps={f"{processor}._temporary_fast_processor_cuda_pool": _here("event_loop:cuda_pool")},
        takes_over=(f"{BASE_PROCESSOR}.process_and_combine_mm_data_async",),
        relies_on=(
            f"{processor}.process_and_combine_mm_data_async",
            f"{_MIXIN}._temporary_fast_processor_cuda_pool",
            # Qwen's runs in a thread, on a loop of its own.
            *(f"{target}#await" for target in family.video_wraps if family is QWEN),
        ),
        reads=protocols(
            *(f"Processor@{processor}", "Executor", "Loaded", "Decoding", "Reader", "Item", "Context"),
            *("Deployment", *_DISCARDING),
        ),
        traits={"media_thread_pools": protocols("ThreadSetup", "ThreadPools"), "cuda_pool_per_call": ()},
        needs=(f"{family.prefix}_pipeline",),
    )


def _checks(family: ProcessorFamily) -> Patch:
    return Patch(
        f"{family.prefix}_checks",
        "exact",
        family.models,
        why="On some bad input stock answers 500, or its scheduler stops.",
        retire_when="stock answers all malformed media and placeholders with a 400",
        module=family.module,
        needs=(f"{family.prefix}_corrections",),
        roles=_PREPARING,
    )


def _pixels(family: ProcessorFamily) -> Patch:
    images, videos, processor = family.image_processors, family.video_processors, family.processor
    callers = ["_call_processor", *["_run_image_processor"] * family.has_image_cache]
    # An early cast gives the same bits only if nothing touches the pixels before SGLang's own.
    casting = (f"{BASE_PROCESSOR}._call_processor", *(f"{processor}.{caller}" for caller in callers[1:]))

    def why_not(model: Model) -> str | None:
        is_known = not model.parts or any(
            kind.partition(":")[2] in model.parts for kind in (*images, *videos)
        )
        return None if is_known else f"the parts of its processor, {model.whole}, are not ones that we know"

    return Patch(
        f"{family.prefix}_pixels",
        "exact",
        both(family.models, why_not),
        why="Stock turns pixels into patches through several float32 copies.",
        retire_when="transformers normalises and reorders in one pass",
        module=family.module,
        replaces={
            **{f"{image}._preprocess_image_like_inputs": _here("pixels:images") for image in images},
            **{f"{video}._preprocess": _here("pixels:videos") for video in videos},
        },
        wraps={
            **{f"{image}.__init__": _here("pixel_setup:built_in_an_encoder") for image in images},
            **{f"{processor}.{caller}": _here("pixel_setup:with_pixel_dtype") for caller in callers},
        },
        takes_over=(
            *(f"{image}._preprocess" for image in images),
            *(f"{kind}.{method}" for kind in (*images, *videos) for method in ("resize", "patchify")),
            *(
                f"{_BACKEND}.{name}"
                for name in ("process_image", "rescale_and_normalize", "normalize", "resize")
            ),
            *inside(
                "transformers.image_processing_utils",
                "BaseImageProcessor._preprocess_image_like_inputs",
                "BaseImageProcessor._prepare_image_like_inputs",
            ),
        ),
        only_with=dict.fromkeys(casting, "casts_pixels"),
        relies_on=(
            *casting,
            f"{_MIXIN}._cast_pixel_values",
            f"{_MIXIN}._move_processor_output_to_cpu",
            "sglang.srt.multimodal.exact_gpu_image_preprocess:_preprocess",
        ),
        reads=protocols("Placement", "Context", "Encoder", "Environment", "Flags"),
        traits={"casts_pixels": protocols("Casting", *[f"ImageCache@{processor}"] * family.has_image_cache)},
        needs=("processor_setup",),
        uses=("grid_limit",),
        roles=_PREPARING,
        subject=processor,
    )


FRONTEND_PATCHES = (
    _shared_wrappers("processor_setup", ALL_MODELS, module_of(_CHOICE))._replace(
        wraps={_CHOICE: _here("setup:get_mm_processor")}, reads=protocols("ProcessorChoice")
    ),
    _shared_wrappers("image_loading", ALL_MODELS, module_of(_CHOICE))._replace(
        wraps={LOAD_IMAGE: _here("pipeline:load_image")}, reads=protocols("ImageLoader")
    ),
    *map(_pipeline, PROCESSORS),
    *map(_corrections, PROCESSORS),
    Patch(
        "grid_limit",
        "exact",
        ALL_MODELS,
        why="A client's own grid can make stock allocate without bound, or stop the scheduler.",
        retire_when="stock bounds the grids of preprocessed input",
        module=_BASE_MODULE,
        needs=_PIPELINES,
    ),
    *map(_media, PROCESSORS),
    Patch(
        "disconnects",
        "exact",
        ALL_MODELS,
        why="Stock goes on preparing a video whose client has gone.",
        retire_when="stock watches for a disconnect while it prepares media",
        module=MANAGER,
        wraps={f"{MANAGER}:TokenizerManager._init_req_state": _here("disconnects:note_client")},
        reads=protocols("TokenizerManager", "Request"),
        needs=_MEDIA,
    ),
    Patch(
        "early_hash",
        "exact",
        ALL_MODELS,
        why="Every rank's scheduler stops to hash a video's features.",
        retire_when="SGLANG_MM_PRECOMPUTE_HASH is on by default",
        module=_BASE_MODULE,
        # Whatever else goes into an item's identity must be in place before we hash it.
        relies_on=(
            f"{BASE_PROCESSOR}.finalize_cache_identities",
            f"{BASE_PROCESSOR}._postprocess_mm_items_before_transport",
        ),
        reads=protocols("Item", "Request"),
        needs=_PIPELINES,
    ),
    MEDIA_CACHE,
    *map(_checks, PROCESSORS),
    Patch(
        "qwen_video_stream",
        "exact",
        QWEN.models,
        why="On a CPU, stock resizes a float32 copy of the whole clip.",
        retire_when="stock decodes and resizes in chunks",
        module=QWEN.module,
        takes_over=(
            *inside(
                "sglang.srt.multimodal.qwen_vl_media_processing",
                "preprocess_video_sync",
                "_decode_frames",
                "_resize_frames",
            ),
            *_DECODING,
        ),
        relies_on=(f"{QWEN.module}:preprocess_video", f"{_READER}.close"),
        reads=_STREAM_READS,
        traits=_STREAM_TRAITS,
        needs=("qwen_pipeline",),
        roles=_PREPARING,
    ),
    Patch(
        "glm_video_stream",
        "exact",
        GLM.models,
        why="Stock holds up to three full-size copies of the clip.",
        retire_when="stock decodes and resizes in chunks",
        module=GLM.module,
        takes_over=(
            *inside(
                GLM.module,
                "glm_sample_and_decode_sync",
                "glm_decode_frames_at",
                "_resize_frames_to_max_tokens",
            ),
            *_DECODING,
            *(f"{video}.resize" for video in GLM.video_processors),
        ),
        relies_on=(
            f"{GLM.processor}.process_mm_data_async",
            *(f"{video}._preprocess" for video in GLM.video_processors),
            f"{_READER}.close",
        ),
        reads=_STREAM_READS,
        traits=_STREAM_TRAITS,
        needs=("glm_pipeline",),
        roles=_PREPARING,
    ),
    *map(_pixels, PROCESSORS),
    Patch(
        "shared_memory",
        "exact",
        only("all that send media to the scheduler", lambda model: model.has_media),
        why="Stock copies features through a fresh mapping, one page fault at a time, on the event loop.",
        retire_when="stock writes to the segment, or preprocesses into it",
        module=TRANSPORT,
        replaces={f"{TRANSPORT}:ShmPointerMMData.__init__": _here("transport:share")},
        takes_over=(f"{TRANSPORT}:ShmPointerMMData._create_posix_segment",),
    ),
)
