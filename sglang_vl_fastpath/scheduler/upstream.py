"""What the scheduler's adapters use of SGLang. `common/upstream.py` explains these Protocols."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from sglang_vl_fastpath.common.upstream import (  # noqa: F401
    Context,
    Deployment,
    Encode,
    Environment,
    Execution,
    Flags,
    Inputs,
    Item,
    Items,
    Kinds,
    Roles,
    hashes_all_inputs,
)
from sglang_vl_fastpath.patcher.interfaces import defined_in

if TYPE_CHECKING:  # `status` reads this file, and must not load torch
    import torch

_SRT = "sglang.srt"


class Batch(Protocol):
    multimodal_inputs: list[Inputs | None]
    spec_info: Any


class ForwardBatch(Protocol):
    seq_lens: torch.Tensor
    seq_lens_cpu: torch.Tensor
    mrope_positions: torch.Tensor


@defined_in(f"{_SRT}.mem_cache.common:Req")
class ScheduledRequest(Protocol):
    multimodal_inputs: Inputs | None

    def release_mm_inputs_on_abort(self, *args: object) -> None: ...


@defined_in(f"{_SRT}.mem_cache.common")
class KvCache(Protocol):
    def release_kv_cache(self, req: ScheduledRequest, *args: object, **kwargs: object) -> None: ...


@defined_in(f"{_SRT}.managers.mm_schedule")
class Schedule(Protocol):
    embedding_cache: Any
    host_offload_event: Any
    MultiModalStaticCache: Callable[[int], object]
    EmbeddingResult: Callable[..., object]

    def _move_items_to_device(
        self, items: list[Item], device: torch.device, data_embedding_func: Encode
    ) -> None: ...
    def _get_precomputed_embedding(self, items: list[Item], *args: object) -> torch.Tensor | None: ...
    def _get_chunked_prefill_embedding(
        self,
        data_embedding_func: Callable[..., object],
        embedding_items: list[Item],
        items_size: list[int],
        prefix_length: list[int],
        extend_length: list[int],
        items_offset_list: list[list[tuple[int, int]]],
        input_ids: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]: ...


@defined_in(f"{_SRT}.managers.mm_schedule:MultiModalStaticCache")
class EmbeddingCache(Protocol):
    max_size: int

    def get_single(self, mm_hash: object) -> Any: ...
    def set(self, mm_hash: object, embedding: object) -> bool: ...
    def clear(self) -> None: ...


@defined_in(f"{_SRT}.multimodal.transport.cuda_ipc")
class Lending(Protocol):
    CUDA_IPC_FEATURE_COPY_EVENT_KEY: str


@defined_in(f"{_SRT}.multimodal.transport.cuda_ipc:CudaIpcTensorTransportProxy")
class IpcProxy(Protocol):
    def borrow_on_target_device(self, rebuild_device_idx: int) -> torch.Tensor | None: ...
    def release_borrowed_on_current_stream(self) -> None: ...


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Starting(Protocol):
    def get_init_info(self) -> dict[str, object]: ...


@defined_in(f"{_SRT}.mem_cache.common:Req")
class CountedRequest(Protocol):
    multimodal_inputs: Inputs | None
    cached_tokens: int
    cached_tokens_device: int
    time_stats: Any
    has_log_time_stats: bool


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Prefilling(Protocol):
    tree_cache: Any
    tp_worker: Any
    spec_algorithm: Any
    disaggregation_mode: Any
    is_hybrid_ssm: bool
    is_hybrid_swa: bool
    enable_hicache_storage: bool
    page_size: int
    prefill_decode_interval: int
    max_running_requests: int
    input_blocker: object

    def _add_request_to_queue(self, req: CountedRequest, *args: object) -> None: ...


@defined_in(f"{_SRT}.managers.scheduler_components.metrics_reporter:PrefillStats")
class PrefillCounts(Protocol):
    log_hit_tokens: int
    log_device_hit_tokens: int

    def from_adder(self, adder: object, *args: object) -> object: ...


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Pausing(Protocol):
    def pause_generation(self, *args: object) -> object: ...


@defined_in(f"{_SRT}.mem_cache.common:Req")
class LimitedRequest(Protocol):
    multimodal_inputs: Inputs | None
    origin_input_ids: Sequence[int]
    sampling_params: Any

    def set_finish_with_abort(self, error_msg: str) -> None: ...


@defined_in(f"{_SRT}.mem_cache.common:Req")
class NamespacedRequest(Protocol):
    extra_key: str | None

    def extend_image_inputs(self, image_inputs: Inputs, *args: object, **kwargs: object) -> object: ...


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Limiting(Protocol):
    model_config: Any

    def init_req_max_new_tokens(self, req: LimitedRequest) -> None: ...


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Emptying(Protocol):
    tp_worker: Any

    def flush_cache(self, *args: object) -> bool: ...
    def load_lora_adapter(self, *args: object) -> object: ...
    def load_lora_adapter_from_tensors(self, *args: object) -> object: ...
    def unload_lora_adapter(self, *args: object) -> object: ...


@defined_in(f"{_SRT}.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager")
class Updating(Protocol):
    def update_weights_from_disk(self, *args: object) -> object: ...
    def update_weights_from_distributed(self, *args: object) -> object: ...
    def update_weights_from_tensor(self, *args: object) -> object: ...
    def update_weights_from_ipc(self, *args: object) -> object: ...


@defined_in(f"{_SRT}.managers.scheduler_components.flush_wrapper:SchedulerFlushWrapper")
class FlushRequests(Protocol):
    def handle(self, *args: object) -> object: ...


@defined_in(f"{_SRT}.environ:Envs")
class CacheSize(Protocol):
    SGLANG_VLM_CACHE_SIZE_MB: Any


@defined_in(f"{_SRT}.entrypoints.engine")
class Launching(Protocol):
    SCHEDULER_PIDS_ARG: str

    def _wait_for_scheduler_ready(self, *args: object) -> list[dict[str, object]]: ...


@defined_in(f"{_SRT}.managers.mm_schedule:MultimodalDataItem")
class PaddedItem(Protocol):
    def padding_values(self) -> Sequence[int]: ...


@defined_in(f"{_SRT}.managers.mm_utils")
class Padding(Protocol):
    MultimodalInputs: Callable[..., Inputs]

    def pad_mm_tokens(self, input_ids: Sequence[int], mm_inputs: Inputs) -> Sequence[int]: ...


@defined_in(f"{_SRT}.multimodal.evs")
class Pruning(Protocol):
    EVS: type


@defined_in()
class Model(Protocol):
    def get_image_feature(self, items: list[Item]) -> torch.Tensor: ...
    def get_video_feature(self, items: list[Item]) -> torch.Tensor: ...


@defined_in(f"{_SRT}.layers.rotary_embedding.utils")
class Rotary(Protocol):
    def apply_rotary_pos_emb_native(
        self, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *args: object
    ) -> object: ...


class Tower(Protocol):
    spatial_merge_size: int
