"""What the processor uses of SGLang. `common/upstream.py` explains these Protocols.

`load(protocol)` returns the module that a Protocol describes. The processor has no digests: these signatures
guard it, and so does `trial.py`. What only some releases have is found by looking for it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Protocol

from sglang_vl_fastpath.common.upstream import (  # noqa: F401
    Context,
    Deployment,
    Environment,
    Flags,
    Item,
    Items,
    Kinds,
    Roles,
    hashes_all_inputs,
)
from sglang_vl_fastpath.patcher.interfaces import defined_in, load

if TYPE_CHECKING:  # `status` reads this file, and must not load torch
    import torch
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

_SRT = "sglang.srt"
_BASE = f"{_SRT}.multimodal.processors.base_processor"
_QWEN = f"{_SRT}.multimodal.processors.qwen_vl"
_READER = f"{_SRT}.utils.video_decoder"
_MANAGER = f"{_SRT}.managers.tokenizer_manager"

Settings = Mapping[str, Any]  # one kind's part of `--mm-process-config`


# A request


@defined_in(f"{_SRT}.managers.io_struct:GenerateReqInput")
class Request(Protocol):
    rid: str | list[str]
    image_data: Any
    video_data: object
    audio_data: object
    sampling_params: dict[str, Any] | None
    mm_hashes: object
    mm_content_hashes: Sequence[str | None] | None
    cache_salt: object
    extra_key: object
    background: bool


class Batch(Protocol):
    """A request of SGLang's once it has been normalised."""

    batch_size: int


@defined_in(f"{_SRT}.managers.io_struct")
class Requests(Protocol):
    GenerateReqInput: Callable[..., Request]
    VideoData: Callable[..., Any]


@defined_in(f"{_MANAGER}:TokenizerManager")
class TokenizerManager(Protocol):
    def _init_req_state(
        self, obj: Request, request: object = None, *args: object, **kwargs: object
    ) -> None: ...


@defined_in(f"{_MANAGER}:TokenizerManager")
class Sending(Protocol):
    """What `early_prefill` uses to send a request of its own."""

    mm_processor: Any
    rid_to_state: dict[str, RequestState]
    is_pause: bool
    enable_trace: bool
    allow_auto_truncate: bool
    max_req_input_len: int

    def init_running_status(self) -> None: ...
    def _init_req_state(self, obj: Request) -> None: ...
    def _validate_one_request(self, obj: Request, input_ids: list[int]) -> None: ...
    def _create_tokenized_object(
        self, obj: Request, input_text: str, input_ids: list[int], input_embeds: None, mm_inputs: Output
    ) -> object: ...
    async def _send_one_request(self, tokenized_obj: object) -> None: ...
    def _dispatch_to_scheduler(self, obj: object) -> object: ...


@defined_in(f"{_MANAGER}:ReqState")
class RequestState(Protocol):
    obj: Any
    event: Any
    finished: bool
    dispatched: bool
    abort_sent: bool
    out_list: list[dict[str, Any]]
    time_stats: Any


@defined_in(f"{_SRT}.observability.req_time_stats:APIServerReqTimeStats")
class RequestTimes(Protocol):
    first_token_time: float


@defined_in(f"{_SRT}.managers.io_struct")
class Generations(Protocol):
    GenerateReqInput: type[Any]
    AbortReq: Callable[..., object]


@defined_in(f"{_MANAGER}:TokenizerManager")
class Generating(Protocol):
    request_logger: Any

    async def generate_request(
        self, obj: Request, request: object = None, *args: object, **kwargs: object
    ) -> object: ...


@defined_in(f"{_SRT}.entrypoints.openai.serving_base:OpenAIServingBase")
class OpenAiRoute(Protocol):
    async def handle_request(self, request: object, raw_request: object) -> object: ...


@defined_in(f"{_SRT}.entrypoints.engine:Engine")
class Engine(Protocol):
    def generate(self, *args: object, **kwargs: object) -> object: ...
    def encode(self, *args: object, **kwargs: object) -> object: ...
    async def async_generate(self, *args: object, **kwargs: object) -> object: ...
    async def async_encode(self, *args: object, **kwargs: object) -> object: ...


@defined_in(f"{_SRT}.entrypoints.http_server")
class Http(Protocol):
    HTTPException: Callable[[int, str], Exception]


@defined_in(f"{_SRT}.entrypoints.http_server:ORJSONRequest")
class Body(Protocol):
    async def json(self) -> object: ...


@defined_in(f"{_BASE}:MultimodalProcessorOutput")
class Output(Protocol):
    mm_items: list[Item]
    input_ids: list[int]
    padded_input_ids: list[int] | None
    mrope_positions: torch.Tensor
    mrope_position_delta: torch.Tensor

    def build_padded_input_ids(self, input_ids: list[int], mm_items: list[Item]) -> list[int] | None: ...


@defined_in(_BASE)
class Outputs(Protocol):
    MultimodalProcessorOutput: Any


# SGLang's processors


class HfConfig(Protocol):
    """transformers' configuration of the model."""

    model_type: str
    architectures: list[str]
    vision_config: Any

    def get_text_config(self) -> Any: ...


class MediaSnapshot(Protocol):
    """An image's bytes, or its pixels, as SGLang's artifact path has read them."""

    data: Any
    content_digest: str


class ArtifactInput(Protocol):
    """An image that SGLang's own cache lacks. `media` is what `decode_media_snapshot` has returned."""

    media: Any
    content_digest: str
    artifact_key: str


@defined_in(f"{_SRT}.managers.multimodal_processor")
class Choice(Protocol):
    def get_mm_processor_cls(self, hf_config: object, *args: object) -> type | None: ...
    def get_mm_processor(self, hf_config: object, *args: object, **kwargs: object) -> Processor: ...


@defined_in()
class Processor(Protocol):
    models: list[type]
    hf_config: HfConfig
    server_args: Any
    mm_tokens: Any
    image_config: Settings
    video_config: Settings
    _processor: ProcessorMixin
    _tokenizer: PreTrainedTokenizerBase
    _tokenizer_auto_adds_specials: bool
    io_executor: Executor
    mm_processor_executor: Any
    mm_io_worker_num: int
    mm_processor_worker_num: int
    mm_preprocess_cache: Any
    uses_media_artifacts_without_cache: bool
    gpu_image_decode: object
    video_preprocessing_device: str | None
    disable_fast_image_processor: bool
    keep_mm_features_on_device: bool
    cudaipc_mmfeature_pool: IpcPool

    async def process_mm_data_async(
        self, image_data: object, input_text: object, request_obj: Request, *args: object
    ) -> Output: ...
    def process_and_combine_mm_data(self, *args: object) -> object: ...
    def compute_mrope_positions(self, input_ids: Sequence[int], mm_items: list[Item]) -> object: ...
    def shutdown(self) -> None: ...
    def _is_preprocessed_input(self, data: object) -> bool: ...
    def _fast_image_processor_device(self, processor: object) -> str | None: ...
    def _temporary_fast_processor_cuda_pool(self, device: str | None) -> Any: ...
    def _postprocess_mm_items_before_transport(self, mm_items: list[Item], *, images: None) -> list[Item]: ...
    def _prepare_mm_items_for_transport(self, mm_items: list[Item]) -> list[Item]: ...


@defined_in(f"{_QWEN}:QwenVLImageProcessor")
class QwenProcessor(Protocol):
    model_type: str
    mm_tokens: Any
    vision_start_token_id: int
    vision_end_token_id: int
    _spatial_merge_size: int
    _tokens_per_second: float | None

    def _mark_cuda_ipc_features_for_deferred_reconstruction(self, mm_items: list[Item]) -> None: ...
    def _compute_image_only_mrope_positions_from_offsets(
        self, input_len: int, mm_items: list[Item], dtype: torch.dtype, device: torch.device
    ) -> MropePositions | None: ...


@defined_in(f"{_QWEN}:QwenVLImageProcessor")
class Artifacts(Protocol):
    """The methods of SGLang's artifact path, which it takes for a Qwen request with images alone."""

    artifact_modality: object

    def snapshot_media_source(self, source: object, modality: object) -> MediaSnapshot: ...
    def decode_media_snapshot(self, snapshot: MediaSnapshot, modality: object) -> object: ...
    def prepare_artifact_batch(self, entries: list[ArtifactInput], *args: object) -> list[object]: ...
    def _artifact_key(self, content_digest: str, source: object) -> str: ...


@defined_in(_QWEN)
class QwenModule(Protocol):
    QwenVLImagePreprocessArtifact: Callable[..., object]
    resolve_multimodal_item_hash: Callable[..., int]
    smart_resize: Callable[..., tuple[int, int]]
    smart_nframes: Callable[..., int]


@defined_in(f"{_SRT}.multimodal.processors.glm4v")
class GlmModule(Protocol):
    def split_glm_video_items(self, mm_data: object) -> tuple[list[object], list[Settings]]: ...
    def glm_processor_video_config(self, processor: object) -> dict[str, Any]: ...
    def _merge_glm_video_configs(
        self, default_config: Settings, item_configs: list[Settings]
    ) -> list[Settings]: ...
    def preprocess_video_frames_sync(self, frame_list: object) -> tuple[list[Any], Settings]: ...
    def _hf_sample_frame_indices(
        self, video_processor: object, total_frames: int, fps: float, duration: float, video_config: Settings
    ) -> list[int] | None: ...
    def glm_sample_frame_indices(
        self, total_frames: int, fps: float, duration: float, *, target_fps: object, max_frame_count: object
    ) -> list[int]: ...


MropePositions = tuple["torch.Tensor", "torch.Tensor"]  # M-RoPE's positions, and their lead over the tokens


@defined_in(f"{_SRT}.layers.rotary_embedding")
class Positions(Protocol):
    MRotaryEmbedding: Any


# Reading and decoding


@defined_in(f"{_SRT}.multimodal.media_artifacts.base")
class ImageLoader(Protocol):
    load_image: Callable[..., tuple[Any, object]]
    parse_content_hash: Callable[[object], str | None]
    snapshot_media: Callable[[object], MediaSnapshot]
    media_preprocess_kwargs: Callable[..., dict[str, object]]


class Loaders(Protocol):
    """The functions of the module that defines `load_image`, which is another in each release line."""

    CLIENT_MEDIA_EXCEPTIONS: tuple[type[Exception], ...]

    def get_image_bytes(self, image_file: str | bytes) -> bytes: ...
    def _normalize_video_input(self, video_file: object) -> bytes | str | None: ...
    def smart_to_rgb(self, image: object) -> Any: ...


@defined_in(_READER)
class Decoding(Protocol):
    VideoDecoderWrapper: Callable[..., VideoDecoder]
    _BACKEND: str


@defined_in(f"{_READER}:VideoDecoderWrapper")
class VideoDecoder(Protocol):
    _decoder: Any  # torchcodec's or decord's
    _tc_kwargs: dict[str, str]
    avg_fps: float
    frame_shape: tuple[int, int]

    def get_frames_as_tensor(self, indices: list[int]) -> torch.Tensor: ...
    def __len__(self) -> int: ...


def loaders() -> Loaders:
    return module_of(load(ImageLoader).load_image)


def module_of(function: Callable[..., object]) -> Any:
    return sys.modules[function.__module__]


@functools.cache
def _budgets() -> Any:
    """Returns the module with which SGLang limits a request's bytes from 1.0 on, or None."""
    name = f"{_SRT}.multimodal.media_budget"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def separate_media_budget() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which bytes are not charged to the request, which has paid for them already."""
    return _budgets().media_budget() if _budgets() else contextlib.nullcontext()


def check_decoded_bytes(size: int) -> None:
    """Raises ValueError if one decode of this size is more than SGLang allows."""
    if _budgets():
        _budgets().check_decoded_bytes(size)


@functools.cache
def loader_turns_photos() -> bool:
    """Returns whether SGLang's loader follows a photo's orientation, which it does from 1.0 on."""
    return "apply_exif_orientation" in inspect.signature(load(ImageLoader).load_image).parameters


# Sending and keeping


@defined_in(f"{_SRT}.multimodal.transport.cuda_ipc:MmItemMemoryPool")
class IpcPool(Protocol):
    def cancel_proxy(self, proxy: object) -> None: ...


@defined_in(f"{_SRT}.multimodal.transport.cuda_ipc")
class CudaIpc(Protocol):
    CudaIpcTensorTransportProxy: type


@defined_in(f"{_SRT}.managers.mm_utils")
class Transport(Protocol):
    ShmPointerMMData: Any
    make_shm_name: Callable[[str], str]

    def _wrap_tensor_or_list(self, value: object, precomputed_hash: object = None, *args: object) -> Any: ...


@defined_in(f"{_MANAGER}:TokenizerManager")
class Flushing(Protocol):
    mm_processor: object

    async def flush_cache(self, *args: object, **kwargs: object) -> Any: ...


@defined_in(_MANAGER)
class Manager(Protocol):
    TokenizerManager: type
    kill_process_tree: Callable[..., None]


# An encoder server


@defined_in(f"{_SRT}.disaggregation.encoder.preprocessor:EncoderPreprocessor")
class Preprocessor(Protocol):
    model_config: Any
    vision_config: Mapping[str, Settings]
    encoder_media_processor_config: Any
    image_processor: object
    video_processor: object
    use_image_processor_gpu: bool
    io_executor: Executor
    preproc_executor: Executor
    _model_preprocessor: object

    async def _process_image_items(self, mm_items: object, *args: object) -> Any: ...
    async def _process_video_items(self, mm_items: object, *args: object) -> Any: ...
    def _calculate_timestamps(self, indices: list[float], video_fps: float, merge_size: int) -> object: ...


@defined_in(f"{_SRT}.disaggregation.encoder.receiver:MMReceiverBase")
class Receiver(Protocol):
    def _extract_url_data(self, request_obj: Request) -> list[dict[str, Any]]: ...
