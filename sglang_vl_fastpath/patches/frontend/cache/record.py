from sglang_vl_fastpath.media.cache.budget import why_off
from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches.families import GLM, KNOWN_PROCESSORS, PROCESSORS, QWEN, THREADED, both
from sglang_vl_fastpath.patches.naming import (
    BASE_PROCESSOR,
    LOAD_IMAGE,
    LOAD_VIDEO,
    MANAGER,
    TRANSPORT,
    adapter,
    inside,
    protocols,
)

_ARTIFACTS = "sglang.srt.multimodal.media_artifacts.base"
_MIXIN = f"{_ARTIFACTS}:MediaArtifactCacheMixin"


def _here(name: str) -> str:
    return adapter(f"frontend.cache.{name}")


def _of_base(*names: str) -> tuple[str, ...]:
    return tuple(f"{BASE_PROCESSOR}.{name}" for name in names)


MEDIA_CACHE = Patch(
    "media_cache",
    "exact",
    both(KNOWN_PROCESSORS, THREADED.why_not),
    why="Stock decodes, resizes, copies and hashes all media again for every turn of a conversation.",
    retire_when="stock keeps prepared images and video by default, and sends them without a copy",
    module=MANAGER,
    replaces={
        LOAD_VIDEO: _here("loading:video"),
        f"{BASE_PROCESSOR}.process_mm_data": _here("processing:process_mm_data"),
        f"{_MIXIN}.prepare_media_artifacts_without_cache": _here("artifacts:prepare"),
        f"{TRANSPORT}:_wrap_tensor_or_list": _here("sending:wrap"),
    },
    wraps={
        f"{BASE_PROCESSOR}.fast_load_mm_data": adapter("frontend.pipeline:load_each"),
        f"{MANAGER}:TokenizerManager.flush_cache": _here("lifetime:flush"),
        f"{BASE_PROCESSOR}.shutdown": _here("lifetime:shutdown"),
        f"{_MIXIN}.snapshot_media_source": _here("artifacts:snapshot"),
        f"{MANAGER}:kill_process_tree": _here("lifetime:kill_process_tree"),
    },
    takes_over=(
        f"{BASE_PROCESSOR}.process_and_combine_mm_data_async",
        *inside(
            "transformers.processing_utils",
            "ProcessorMixin._process_images",
            "ProcessorMixin._process_videos",
            "ProcessorMixin.get_text_with_replacements",
        ),
    ),
    relies_on=(
        LOAD_IMAGE,
        # All that sees a stand-in, or an item without its features
        *_of_base("load_mm_data", "process_and_combine_mm_data", "_process_and_collect_mm_items"),
        *_of_base(
            "_finalize_mm_items", "_postprocess_mm_items_before_transport", "finalize_cache_identities"
        ),
        f"{QWEN.processor}._process_mm_data_uncached",
        f"{QWEN.module}:QwenVLImagePreprocessArtifact",
        f"{GLM.processor}.process_mm_data_async",
        "transformers.processing_utils:ProcessorMixin.__call__",
        # What makes up an item's identity
        *inside(
            "sglang.srt.managers.mm_schedule",
            *(f"MultimodalDataItem.{name}" for name in ("set_pad_value", "set_hash")),
        ),
        # The receiver maps a segment copy-on-write, and removes only the name that it was given.
        f"{TRANSPORT}:ShmPointerMMData",
    ),
    reads=protocols(
        *("Caching", "Artifacts", "Identities", "Stopping", "Loaded", "Request", "Item"),
        *("Flushing", "Items", "CudaIpc", "IpcPool", "Context", "Environment", "Flags"),
    ),
    traits={"budgets_media_bytes": protocols("MediaBudget")},
    needs=tuple(f"{family.prefix}_pipeline" for family in PROCESSORS),
    also_needs=(("image_loading",),),
    uses=("grid_limit",),
    roles=("http", "encoder"),
    why_off=why_off,
)
