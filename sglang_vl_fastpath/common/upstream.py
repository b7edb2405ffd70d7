"""What all the folders use of SGLang.

mypy holds the adapters to these Protocols. Before a patch is installed, SGLang's source is held to those
that its record `reads`: a name that is gone, or a signature that no longer fits, skips the patch. A Protocol
without a home only names what the patch's digests already cover.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from sglang_vl_fastpath.patcher.interfaces import defined_in, load, used_in

if TYPE_CHECKING:  # `status` reads this file, and must not load torch
    import torch

_SRT = "sglang.srt"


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


# An item of media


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


@defined_in(f"{_SRT}.managers.mm_utils")
class Kinds(Protocol):
    Modality: Any


@defined_in(f"{_SRT}.managers.mm_schedule")
class Items(Protocol):
    MultimodalDataItem: type[Any]


def hashes_all_inputs() -> bool:
    """SGLang 0.5 knows some images by their file's bytes, and a video by its pixels without their timing."""
    return hasattr(load(Items).MultimodalDataItem, "bind_processor_fingerprint")
