"""What the adapters use of SGLang, each name once, and the traits in which its releases differ.

mypy holds the adapters to these Protocols. Before a patch is installed, SGLang's source is held to those
that its record `reads`: a name that is gone, or a signature that no longer fits, skips the patch. A Protocol
without a home only names what the patch's digests already cover.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from sglang_vl_fastpath.patcher.interfaces import defined_in, used_in

if TYPE_CHECKING:  # `status` reads this file, and must not load torch
    import torch

# `tools/check_release.py --record` demands an answer to each. The patch that asks has a digest that pins it.
TRAITS = {
    "attention_spans_video": "Qwen2.5-VL's full attention spans a whole video, and not one frame",
    "sdpa_takes_host_lengths": "Qwen3-VL gives SDPA the segments' ends as a list too",
    "limits_decoded_bytes": "the video decoder refuses too many decoded bytes in one call",
    "budgets_media_bytes": "the loader counts the bytes of a request's media against a limit",
    "sizes_qwen3_video": "it has `qwen_vl_media_processing`, whose steps go on on the CPU if the GPU is full",
    "hashes_all_inputs": "an item's identity covers its features and its timing",
    "casts_pixels": "the processor casts pixels to the model's type",
    "media_thread_pools": "the processor's threads inherit their caller's context and select its GPU",
    "cuda_pool_per_call": "each processor call makes and destroys a GPU memory pool",
}

_SRT = "sglang.srt"
_PROCESSORS = f"{_SRT}.multimodal.processors.base_processor"
_PROCESSOR = f"{_PROCESSORS}:BaseMultimodalProcessor"
_READER = f"{_SRT}.utils.video_decoder"


# The server's settings


@used_in(f"{_SRT}.layers.sampler")
class Determinism(Protocol):
    rl_on_policy_target: str | None
    enable_deterministic_inference: bool


@used_in(f"{_SRT}.layers.sampler")
class Execution(Protocol):
    deterministic: Determinism


@used_in(f"{_SRT}.entrypoints.engine")
class Deployment(Protocol):
    """Fields of several groups of settings."""

    tp_size: int
    nnodes: int
    moe: Deployment
    elastic_ep_backend: str | None
    tokenizer_worker_num: int


@used_in("sglang.launch_server")
class Encoder(Protocol):
    encoder_only: bool


@used_in(f"{_SRT}.managers.tokenizer_manager")
class Language(Protocol):
    language_only: bool


@defined_in(f"{_SRT}.runtime_context")
class Context(Protocol):
    def get_exec(self) -> Any: ...
    def get_parallel(self) -> Deployment: ...
    def get_serving(self) -> Deployment: ...
    def get_disagg(self) -> Any: ...
    def get_mm(self) -> Any: ...
    def get_model(self) -> Any: ...


@defined_in(f"{_SRT}.runtime_context")
class Roles(Protocol):
    def publish_role(self) -> str | None: ...


class Flag(Protocol):
    def get(self) -> bool: ...


@defined_in(f"{_SRT}.environ:Envs")
class Flags(Protocol):
    SGLANG_VIT_ENABLE_CUDA_GRAPH: Flag
    SGLANG_ENCODER_IMAGE_PROCESSOR_USE_GPU: Flag
    SGLANG_MM_SKIP_COMPUTE_HASH: Flag


@defined_in(f"{_SRT}.environ")
class Environment(Protocol):
    envs: Flags


@defined_in(f"{_SRT}.runtime_context")
class Observing(Protocol):
    def get_observability(self) -> Any: ...


@defined_in()
class Server(Protocol):
    """The main object of a process."""

    model_config: Any


@defined_in(f"{_SRT}.model_loader.utils")
class Architectures(Protocol):
    def get_model_architecture(self, model_config: object) -> tuple[type, str]: ...


# A request and its media


@defined_in(f"{_SRT}.managers.io_struct:GenerateReqInput")
class Request(Protocol):
    image_data: object
    video_data: object
    mm_hashes: object
    cache_salt: object
    extra_key: object
    background: bool


@defined_in(f"{_SRT}.managers.tokenizer_manager:TokenizerManager")
class TokenizerManager(Protocol):
    def _init_req_state(
        self, obj: Request, request: object = None, *args: object, **kwargs: object
    ) -> None: ...


@defined_in(f"{_SRT}.managers.tokenizer_manager:TokenizerManager")
class Validating(Protocol):
    async def _tokenize_one_request(self, obj: Request, *args: object, **kwargs: object) -> object: ...


class Named(Protocol):
    name: str


@defined_in(f"{_SRT}.managers.mm_schedule:MultimodalDataItem")
class Item(Protocol):
    modality: Named
    format: Named
    offsets: list[tuple[int, int]]
    feature: Any
    precomputed_embeddings: object
    model_specific_data: dict[str, Any]
    hash: int | None
    pad_value: int | None

    def is_image(self) -> bool: ...
    def set_pad_value(self) -> None: ...
    def set_hash(self, hash_value: int) -> None: ...
    def has_cuda_ipc_proxy(self) -> bool: ...
    def can_defer_cuda_ipc_feature_reconstruction(self) -> bool: ...
    def reconstruct(self, target_device: int) -> None: ...


Encode = Callable[[list[Item]], object]  # a model's `get_image_feature` or `get_video_feature`


@defined_in(f"{_SRT}.managers.mm_utils:MultimodalInputs")
class Inputs(Protocol):
    mm_items: list[Item]
    mrope_positions: torch.Tensor | None
    mrope_position_delta: torch.Tensor | None


# The HTTP process's processor


@defined_in(f"{_SRT}.managers.multimodal_processor")
class ProcessorChoice(Protocol):
    def get_mm_processor(self, hf_config: ModelConfig, *args: object, **kwargs: object) -> Processor: ...


class ModelConfig(Protocol):
    architectures: list[str]


@defined_in(f"{_SRT}.multimodal.processors.executor:MultimodalProcessorExecutor")
class Executor(Protocol):
    async def run(self, function: Callable[..., object]) -> Any: ...


@defined_in(f"{_PROCESSORS}:BaseMultiModalProcessorOutput")
class Loaded(Protocol):
    input_text: str
    input_ids: object
    images: list[object]
    videos: list[object]


@defined_in(f"{_PROCESSORS}:MultimodalProcessorOutput")
class Output(Protocol):
    mm_items: list[Item]
    input_ids: list[int]
    padded_input_ids: list[int] | None
    mrope_positions: torch.Tensor
    mrope_position_delta: torch.Tensor


@defined_in(_PROCESSOR)
class Loader(Protocol):
    async def load_mm_data(
        self, prompt: object, multimodal_tokens: object, image_data: object, video_data: object, *args: object
    ) -> Any: ...


@defined_in(_PROCESSOR)
class Placement(Protocol):
    _processor: Any  # transformers' own
    video_preprocessing_device: str | None

    def _fast_image_processor_device(self, processor: object) -> str | None: ...


@defined_in()
class Served(Protocol):
    models: list[type]


@defined_in()
class Stepping(Protocol):
    io_executor: Any
    mm_processor_executor: Executor | None
    supports_mm_processor_concurrency: bool
    cudaipc_mmfeature_pool: IpcPool | None

    async def process_mm_data_async(self, *args: object, request_obj: Request, **kwargs: object) -> Any: ...
    async def process_and_combine_mm_data_async(self, *args: object, **kwargs: object) -> Any: ...
    def _prepare_mm_items_for_transport(self, mm_items: list[Item]) -> list[Item]: ...
    def process_and_combine_mm_data(
        self, *args: object, processor: object = None, **kwargs: object
    ) -> Any: ...


@defined_in()
class Processor(Placement, Stepping, Protocol):
    server_args: Any
    video_config: Mapping[str, Any]
    mm_io_worker_num: int
    mm_processor_worker_num: int
    keep_mm_features_on_device: bool

    def _temporary_fast_processor_cuda_pool(self, device: str | None) -> object: ...


@defined_in(_PROCESSOR)
class ThreadSetup(Protocol):
    def _worker_thread_initializer(self) -> Callable[[], None] | None: ...
    def _worker_task_setup(self) -> Callable[[], None] | None: ...


@defined_in(f"{_SRT}.multimodal.media_budget")
class ThreadPools(Protocol):
    MediaThreadPool: Any


@defined_in(_PROCESSOR)
class Casting(Protocol):
    _pixel_values_dtype: torch.dtype | None

    def _call_processor(self, processor: object, *args: object, **kwargs: object) -> object: ...


@defined_in()
class ImageCache(Protocol):
    def _run_image_processor(self, processor: object, *args: object, **kwargs: object) -> object: ...


@defined_in(f"{_SRT}.multimodal.transport.cuda_ipc:MmItemMemoryPool")
class IpcPool(Protocol):
    def cancel_proxy(self, proxy: object) -> None: ...


@defined_in(f"{_SRT}.multimodal.transport.cuda_ipc")
class CudaIpc(Protocol):
    CudaIpcTensorTransportProxy: type


@defined_in(f"{_SRT}.multimodal.processors.qwen_vl")
class QwenVideo(Protocol):
    async def preprocess_video(self, vr: Reader, *args: object, **kwargs: object) -> object: ...


@defined_in(f"{_SRT}.multimodal.processors.glm4v")
class GlmVideo(Protocol):
    def glm_sample_and_decode_sync(
        self, vr: Reader, video_config: object = None, video_processor: object = None
    ) -> object: ...


@defined_in(_READER)
class Decoding(Protocol):
    VideoDecoderWrapper: type
    _BACKEND: str


@defined_in(f"{_READER}:VideoDecoderWrapper")
class Reader(Protocol):
    _decoder: Any  # torchcodec's or decord's
    _source: bytes | str
    _tc_kwargs: dict[str, str]
    _num_decode_threads: int
    avg_fps: float
    frame_shape: tuple[int, int]
    get_frames_as_tensor: Callable[[list[int]], torch.Tensor]

    def __len__(self) -> int: ...


@defined_in(f"{_READER}:VideoDecoderWrapper")
class LimitedReader(Protocol):
    def _check_batch_size(self, count: int) -> None: ...


class PixelProcessor(Protocol):
    """transformers' image or video processor."""

    patch_size: int
    merge_size: int
    temporal_patch_size: int
    size: object
    resample: object
    do_resize: bool
    resize: Callable[..., torch.Tensor]
    rescale_and_normalize: Callable[..., torch.Tensor]
    convert_to_rgb: Callable[..., Any]


class QwenPositions(Protocol):
    model_type: str
    _spatial_merge_size: int


# The media cache


@defined_in(_PROCESSOR)
class Caching(Placement, Protocol):
    _tokenizer: Any
    _tokenizer_auto_adds_specials: bool
    image_config: Mapping[str, Any]
    video_config: Mapping[str, Any]
    mm_preprocess_cache: Any
    precompute_hash_before_cpu_transfer: bool

    async def fast_load_mm_data(
        self, *args: object, prompt: object, image_data: object, video_data: object
    ) -> Any: ...
    def process_and_combine_mm_data(self, *args: object, **kwargs: object) -> Any: ...
    def shutdown(self) -> None: ...


class Threaded(Protocol):
    io_executor: Any


@defined_in(f"{_SRT}.multimodal.media_artifacts.base:MediaArtifactCacheMixin")
class Artifacts(Threaded, Protocol):
    artifact_modality: object

    def snapshot_media_source(self, source: object, modality: object) -> Any: ...
    def _artifact_key(self, content_digest: str, source: object) -> str: ...


class Artifact(Protocol):
    feature: torch.Tensor
    feature_hash: int
    model_specific_data: dict[str, torch.Tensor]


@defined_in(f"{_SRT}.multimodal.cache.identity")
class Identities(Protocol):
    def media_preprocess_kwargs(self, source: object, *, defaults: Mapping[str, str]) -> object: ...


@defined_in(f"{_SRT}.multimodal.media_budget")
class MediaBudget(Protocol):
    def media_budget(self) -> Any: ...


@defined_in(f"{_SRT}.managers.tokenizer_manager:TokenizerManager")
class Flushing(Protocol):
    mm_processor: object

    async def flush_cache(self, *args: object, **kwargs: object) -> Any: ...


@defined_in(f"{_SRT}.managers.tokenizer_manager")
class Stopping(Protocol):
    kill_process_tree: Callable[..., None]


# An encoder server


@defined_in(f"{_SRT}.disaggregation.encoder.preprocessor:EncoderPreprocessor")
class Preprocessor(Protocol):
    model_config: Any
    vision_config: Mapping[str, Any]
    image_processor: object
    video_processor: object
    use_image_processor_gpu: bool
    io_executor: Any
    preproc_executor: Any
    _model_preprocessor: object

    def _load_single_item(self, data: object, modality: object) -> Any: ...
    async def _process_image_items(self, mm_items: object, *args: object) -> Any: ...
    async def _process_video_items(self, mm_items: object, *args: object) -> Any: ...
    async def _flatten_and_load_images(self, mm_items: object) -> Any: ...
    async def _flatten_and_load_videos(self, mm_items: object) -> Any: ...


@defined_in(f"{_SRT}.disaggregation.encoder.receiver:MMReceiverBase")
class Receiver(Protocol):
    def _extract_url_data(self, request_obj: Request) -> list[dict[str, Any]]: ...


# The checks and the fixes


@defined_in()
class Checked(Protocol):
    hf_config: Any
    mm_tokens: Any
    io_executor: Any
    smart_rgb_conversion: bool
    uses_media_artifacts_without_cache: bool
    mm_preprocess_cache: Any

    def process_and_combine_mm_data(self, base_output: Loaded, *args: object) -> Any: ...
    async def legacy_load_mm_data(self, *args: object, prompt: str, multimodal_tokens: object) -> Any: ...
    async def fast_load_mm_data(self, *args: object, prompt: str, multimodal_tokens: object) -> Any: ...
    async def process_mm_data_async(self, *args: object) -> Any: ...
    def compute_mrope_positions(self, input_ids: Sequence[int], mm_items: list[Item]) -> object: ...
    def _load_single_item(self, data: object, modality: object) -> Any: ...
    def _is_preprocessed_input(self, data: object) -> bool: ...


@defined_in(f"{_SRT}.multimodal.media_artifacts.base")
class ImageLoader(Protocol):
    load_image: Callable[..., tuple[object, object]]


@defined_in()
class ArtifactMaker(Protocol):
    def prepare_artifact_batch(self, entries: list[Any], *args: object) -> list[Artifact]: ...
    def _artifact_key(self, content_digest: str, source: object) -> str: ...


@defined_in(f"{_SRT}.multimodal.processors.qwen_vl")
class QwenSizes(Protocol):
    smart_resize: Callable[..., tuple[int, int]]
    smart_nframes: Callable[..., int]


@defined_in(f"{_SRT}.multimodal.processors.glm4v")
class GlmFrames(Protocol):
    def _hf_sample_frame_indices(
        self, video_processor: object, total_frames: int, fps: float, duration: float, video_config: object
    ) -> list[int] | None: ...
    def glm_sample_frame_indices(
        self, total_frames: int, fps: float, duration: float, *, target_fps: object, max_frame_count: object
    ) -> list[int]: ...


@defined_in(f"{_SRT}.entrypoints.openai.serving_chat:OpenAIServingChat")
class Chat(Protocol):
    tokenizer_manager: object

    def _convert_to_internal_request(self, request: object, raw_request: object = None) -> object: ...


@defined_in(f"{_SRT}.managers.io_struct")
class MediaTypes(Protocol):
    ImageData: type
    VideoData: type


@defined_in(f"{_SRT}.layers.rotary_embedding")
class Positions(Protocol):
    MRotaryEmbedding: Any


@defined_in(f"{_SRT}.multimodal.qwen_vl_media_processing")
class QwenFrames(Protocol):
    def _decode_frames(self, vr: Reader, indices: list[int], retry_on_cpu_after_gpu_oom: bool) -> Any: ...
    def _resize_frames(
        self, video: torch.Tensor, size: list[int], retry_on_cpu_after_gpu_oom: bool, **options: object
    ) -> torch.Tensor: ...


@defined_in(f"{_SRT}.multimodal.media_budget")
class DecodingBudget(Protocol):
    def check_decoded_bytes(self, size: int) -> None: ...


# The scheduler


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
class Items(Protocol):
    MultimodalDataItem: type[Any]


@defined_in(f"{_SRT}.managers.mm_schedule")
class Schedule(Protocol):
    embedding_cache: Any
    host_offload_event: Any
    MultiModalStaticCache: Callable[[int], object]
    EmbeddingResult: Callable[..., object]

    def _move_items_to_device(
        self, items: list[Item], device: torch.device, data_embedding_func: Encode
    ) -> None: ...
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


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Pausing(Protocol):
    def pause_generation(self, *args: object) -> object: ...


@defined_in(f"{_SRT}.mem_cache.common:Req")
class LimitedRequest(Protocol):
    multimodal_inputs: Inputs | None
    origin_input_ids: Sequence[int]
    sampling_params: Any

    def set_finish_with_abort(self, error_msg: str) -> None: ...


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Limiting(Protocol):
    model_config: Any

    def init_req_max_new_tokens(self, req: LimitedRequest) -> None: ...


@defined_in(f"{_SRT}.managers.scheduler:Scheduler")
class Emptying(Protocol):
    def flush_cache(self, *args: object) -> bool: ...


@defined_in(f"{_SRT}.environ:Envs")
class CacheSize(Protocol):
    SGLANG_VLM_CACHE_SIZE_MB: Any


@defined_in(f"{_SRT}.entrypoints.engine")
class Launching(Protocol):
    SCHEDULER_PIDS_ARG: str

    def _wait_for_scheduler_ready(self, *args: object) -> list[dict[str, object]]: ...


@defined_in(f"{_SRT}.managers.mm_utils")
class Kinds(Protocol):
    Modality: Any


@defined_in(f"{_SRT}.managers.mm_schedule:MultimodalDataItem")
class PaddedItem(Protocol):
    def padding_values(self) -> Sequence[int]: ...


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


# The towers


@defined_in()
class Tower(Protocol):
    blocks: Sequence[Any]
    device: torch.device
    dtype: torch.dtype
    spatial_merge_size: int
    rotary_pos_emb: Any
    patch_embed: Any

    def __getattr__(self, name: str) -> Any:
        """What a family's own flow reads is what its recorded `forward` reads."""


@defined_in()
class TowerModule(Protocol):
    VisionAttentionMetadata: type

    def is_npu(self) -> bool: ...
    def __getattr__(self, name: str) -> Any: ...


@defined_in(f"{_SRT}.layers.attention.vision:VisionAttention")
class Attention(Protocol):
    qkv_backend: object


@defined_in(f"{_SRT}.models.qwen3_vl:Qwen3VLMoeVisionModel")
class Qwen3Tower(Protocol):
    pos_embed: object
    num_grid_per_side: int
    deepstack_visual_indexes: list[int]
    deepstack_merger_list: object

    def _use_vectorized_pos_embed(self, *args: object) -> bool: ...
    def fast_pos_embed_interpolate_vectorized(self, grid_thw: object) -> torch.Tensor: ...
    def fast_pos_embed_interpolate_from_list(self, grid_thw: object) -> torch.Tensor: ...


@defined_in(f"{_SRT}.models.qwen3_vl:Qwen3VLMoeVisionModel")
class Qwen3GraphTower(Protocol):
    align_corners: bool
    num_grid_per_side: int

    def _get_interpolation_indices(self, dim_size: int) -> object: ...


@defined_in(f"{_SRT}.models.qwen2_5_vl:Qwen2_5_VisionTransformer")
class Qwen25Tower(Protocol):
    def rot_pos_emb(self, grid_thw: torch.Tensor) -> torch.Tensor: ...


@defined_in(f"{_SRT}.layers.linear:LinearBase")
class Linear(Protocol):
    input_size: int
    output_size: int
    quant_method: object


@defined_in(f"{_SRT}.model_executor.model_runner_components.load_model_utils")
class Loading(Protocol):
    def maybe_precompile_model_kernels_after_loading(self, model: object, *args: object) -> None: ...


@defined_in(f"{_SRT}.layers.layernorm")
class Norms(Protocol):
    RMSNorm: type
    _is_cpu_amx_available: bool
    _has_vllm_rms_norm: bool


@defined_in("sglang.kernels.fused_op")
class FusedOps(Protocol):
    def get_fused_op_backend(self) -> object: ...


@defined_in(f"{_SRT}.layers.layernorm:RMSNorm")
class RmsNorm(Protocol):
    weight: torch.Tensor
    variance_epsilon: float
    variance_size_override: int | None
    fp32_residual: bool
    override_orig_dtype: torch.dtype | None
    _oot_forward_registry: Mapping[str, Mapping[type, object]]
    _forward_method: object

    def _resolve_forward_method(self) -> object: ...
    def forward_cpu(self, x: torch.Tensor, residual: torch.Tensor) -> object: ...
    def forward_cuda(self, x: torch.Tensor, residual: torch.Tensor) -> object: ...
    def forward_hip(self, x: torch.Tensor, residual: torch.Tensor) -> object: ...
    def forward_aiter(self, x: torch.Tensor, residual: torch.Tensor) -> object: ...
