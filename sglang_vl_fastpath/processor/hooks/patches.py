"""The processor's patches. Most are switches, which `switching.py` collects for each request."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

from sglang_vl_fastpath.common import cache_limits
from sglang_vl_fastpath.common.families import (
    ALL_MODELS,
    KNOWN_PROCESSORS,
    PROCESSORS,
    QWEN,
    QWEN3_VL,
    ProcessorFamily,
    both,
    only,
)
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.common.naming import DETERMINISM, MANAGER, adapter, inside, protocols_of
from sglang_vl_fastpath.patcher.records import Hook, Patch

protocols = partial(protocols_of, "processor.hooks")

CHOICE = "sglang.srt.managers.multimodal_processor"
ANY_PROCESSOR = tuple(f"{family.prefix}_processor" for family in PROCESSORS)
PREPARING_ROLES = ("http", "encoder")

_BASE = "sglang.srt.multimodal.processors.base_processor:BaseMultimodalProcessor"
_READER = "sglang.srt.utils.video_decoder:VideoDecoderWrapper"
_TRANSPORT = "sglang.srt.managers.mm_utils"
_MROPE = "sglang.srt.layers.rotary_embedding.mrope"
_NO_HOOK = Hook()
_QWEN2_TYPES = ("qwen2_vl", "qwen2_5_vl")
_QWEN3_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def hook_adapter(name: str) -> str:
    return adapter(f"processor.hooks.{name}")


def _of_type(*types: str) -> Callable[[Model], str | None]:
    """Returns a test for the models of these types, by which SGLang's own code chooses the positions."""
    return lambda model: None if model.type in types else f"we do not know the positions of {model.type}"


POSITION_PATCHES = (
    *(
        Patch(
            f"{family.prefix}_mrope",
            "exact",
            both(family.models, _of_type(*_QWEN2_TYPES, *_QWEN3_TYPES)) if family is QWEN else family.models,
            family.mrope_why,
            retire_when="stock builds positions in time linear in the prompt, without a torch call per span",
            module=_MROPE,
            hook=Hook(
                replaces={f"{_MROPE}:{family.mrope_function}": hook_adapter("mrope:rope_index")},
            ),
            roles=("http", "scheduler"),
        )
        for family in PROCESSORS
    ),
    Patch(
        "qwen3_image_mrope",
        "exact",
        both(
            only(QWEN3_VL.text, lambda model: model.hf_processor == "Qwen3VLProcessor"),
            _of_type(*_QWEN3_TYPES),
        ),
        why="Stock's shortcut for image-only prompts rebuilds every image's positions.",
        retire_when="stock reuses the positions of equal grids",
        module=QWEN.module,
        hook=Hook(
            replaces={
                f"{QWEN.processor}._compute_image_only_mrope_positions_from_offsets": hook_adapter(
                    "mrope:image_only_positions"
                )
            },
        ),
    ),
)


def _processor(family: ProcessorFamily) -> Patch:
    """Returns the internal patch that stands for a family's whole path."""
    skipped = ("load_mm_data", "process_mm_data", "process_and_combine_mm_data")
    return Patch(
        f"{family.prefix}_processor",
        "exact",
        both(family.models, KNOWN_PROCESSORS.why_not),
        why="One path prepares a request's media, however many stages and fixes run in it.",
        retire_when="its stages and its fixes have gone",
        module=family.module,
        hook=Hook(
            bypasses=(
                f"{family.processor}.process_mm_data_async",
                f"{family.module}:{family.video_step}",
                *(f"{base}.{name}" for base in (_BASE, family.processor) for name in skipped),
            ),
            reads=protocols(
                *(
                    f"Processor@{family.processor}",
                    "Request",
                    "Requests",
                    "Output",
                    "Outputs",
                    "Item",
                    "Items",
                ),
                *("Kinds", "Positions", "ImageLoader", "Decoding", "VideoDecoder", "CudaIpc", "IpcPool"),
                *("Context", "Deployment", "Environment", "Flags", *family.reads),
            ),
            subject=family.processor,
        ),
        needs=("processor_choice",),
        is_internal=True,
        roles=(*PREPARING_ROLES, "scheduler"),
    )


def _stages(family: ProcessorFamily) -> Iterator[Patch]:
    """Yields the patches that switch single steps of a family's path."""
    images, videos = family.image_processors, family.video_processors

    def stage(
        name: str, why: str, retire_when: str, hook: Hook = _NO_HOOK, roles: tuple[str, ...] = PREPARING_ROLES
    ) -> Patch:
        needs = (f"{family.prefix}_processor",)
        full_name = f"{family.prefix}_{name}"
        return Patch(
            full_name, "exact", family.models, why, retire_when, family.module, hook, needs, roles=roles
        )

    def why_no_pixels(model: Model) -> str | None:
        is_known = not model.hf_classes or any(
            kind.partition(":")[2] in model.hf_classes for kind in (*images, *videos)
        )
        return (
            None
            if is_known
            else f"the parts of its processor, {model.hf_processor}, are not ones that we know"
        )

    yield stage(
        "media",
        family.media_why,
        "stock prepares all media in threads, and bounds the videos in flight",
        roles=("http",),
    )
    yield stage(
        "checks",
        "On some bad input stock answers 500, or its scheduler stops.",
        "stock answers all malformed media and placeholders with a 400",
    )
    yield stage(
        "video_stream",
        family.stream_why,
        "stock decodes and resizes in chunks",
        Hook(bypasses=(f"{_READER}.get_frames_as_tensor", f"{_READER}._parallel_decode")),
    )
    methods = ("_preprocess", "resize", "patchify")
    yield stage(
        "pixels",
        "Stock turns pixels into image patches through several float32 copies.",
        "transformers normalises and reorders in one pass",
        Hook(bypasses=tuple(f"{hf_class}.{name}" for hf_class in (*images, *videos) for name in methods)),
    )._replace(models=both(family.models, why_no_pixels))


PROCESSOR_PATCHES = (
    Patch(
        "processor_choice",
        "exact",
        ALL_MODELS,
        why="SGLang lets a package bring its own processor only at the cost of other fast paths.",
        retire_when="our processor has gone",
        module=CHOICE,
        hook=Hook(
            wraps={
                f"{CHOICE}:{name}": hook_adapter(f"install:{name}")
                for name in ("get_mm_processor_cls", "get_mm_processor")
            },
            reads=protocols("Choice"),
        ),
        is_internal=True,
        roles=(*PREPARING_ROLES, "scheduler"),
    ),
    *map(_processor, PROCESSORS),
    *(stage for family in PROCESSORS for stage in _stages(family)),
    Patch(
        "grid_limit",
        "exact",
        ALL_MODELS,
        why="A client's own grid can make stock allocate without bound, or stop the scheduler.",
        retire_when="stock bounds the grids of preprocessed input",
        module=CHOICE,
        needs=ANY_PROCESSOR,
    ),
    Patch(
        "disconnects",
        "exact",
        ALL_MODELS,
        why="Stock goes on preparing a video whose client has gone.",
        retire_when="stock watches for a disconnect while it prepares media",
        module=MANAGER,
        hook=Hook(
            wraps={f"{MANAGER}:TokenizerManager._init_req_state": hook_adapter("manager:note_client")},
            reads=protocols("TokenizerManager", "Request"),
        ),
        needs=tuple(f"{family.prefix}_media" for family in PROCESSORS),
    ),
    Patch(
        "early_hash",
        "exact",
        ALL_MODELS,
        why="Every rank's scheduler stops to hash a video's features.",
        retire_when="SGLANG_MM_PRECOMPUTE_HASH is on by default",
        module=CHOICE,
        needs=ANY_PROCESSOR,
    ),
    Patch(
        "png_decoder",
        "exact",
        ALL_MODELS,
        why="Pillow's PNG decoder is over half of what a new screenshot costs the HTTP process.",
        retire_when="Pillow is as fast",
        module=CHOICE,
        needs=ANY_PROCESSOR,
        roles=PREPARING_ROLES,
        why_off=lambda: None if find_spec("imagecodecs") else "it needs the package imagecodecs",
    ),
    Patch(
        "skip_frames",
        "exact",
        ALL_MODELS,
        why="Stock decodes every frame of a video, although many are neither sampled nor referenced.",
        retire_when="torchcodec skips such frames",
        module=CHOICE,
        needs=tuple(f"{family.prefix}_video_stream" for family in PROCESSORS),
        also_needs=(ANY_PROCESSOR,),
        roles=PREPARING_ROLES,
        why_off=lambda: None if find_spec("av") else "it needs the package av",
    ),
    Patch(
        "scheduler_link",
        "exact",
        ALL_MODELS,
        why="SGLang's processor has no way to the scheduler.",
        retire_when="early_prefill has gone",
        module=MANAGER,
        hook=Hook(
            wraps={
                f"{MANAGER}:TokenizerManager.init_running_status": hook_adapter(
                    "manager:link_to_the_scheduler"
                )
            },
            reads=protocols("Sending", "RequestState", "RequestTimes", "Generations"),
        ),
        is_internal=True,
    ),
    Patch(
        "chat_prefix",
        "rounding",  # the model's input is stock's, but the items' order and hashes are not
        ALL_MODELS,
        why="Stock's prefix cache loses a whole chat when a turn adds an image or a video of another kind.",
        retire_when="stock lists items in the prompt's order, each with an identity of its own",
        module=CHOICE,
        hook=Hook(
            reads=DETERMINISM,
        ),
        needs=ANY_PROCESSOR,
    ),
    Patch(
        "media_cache",
        "exact",
        ALL_MODELS,
        why="Stock decodes, resizes, copies and hashes all media again for every turn of a conversation.",
        retire_when="stock keeps prepared images and video by default, and sends them without a copy",
        module=MANAGER,
        hook=Hook(
            wraps={
                f"{_TRANSPORT}:_wrap_tensor_or_list": hook_adapter("transport:wrap_feature"),
                f"{MANAGER}:TokenizerManager.flush_cache": hook_adapter("manager:flush_cache"),
                f"{MANAGER}:kill_process_tree": hook_adapter("manager:kill_process_tree"),
            },
            reads=protocols("Transport", "Flushing", "Manager"),
        ),
        needs=ANY_PROCESSOR,
        roles=PREPARING_ROLES,
        why_off=partial(cache_limits.why_off, cache_limits.MEDIA),
    ),
    Patch(
        "shared_memory",
        "exact",
        only("all that send media to the scheduler", lambda model: model.has_media),
        why="Stock copies features through a fresh mapping, one page fault at a time, on the event loop.",
        retire_when="stock writes to the segment, or preprocesses into it",
        module=_TRANSPORT,
        hook=Hook(
            wraps={f"{_TRANSPORT}:ShmPointerMMData.__init__": hook_adapter("transport:init_pointer")},
            bypasses=inside(_TRANSPORT, "ShmPointerMMData._create_posix_segment"),
            reads=protocols("Transport"),
        ),
    ),
)
