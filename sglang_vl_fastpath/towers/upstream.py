"""What the towers' adapters use of SGLang. `common/upstream.py` explains these Protocols."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from sglang_vl_fastpath.common.upstream import Context, Deployment, Environment, Execution, Flags  # noqa: F401
from sglang_vl_fastpath.patcher.interfaces import defined_in

if TYPE_CHECKING:  # `status` reads this file, and must not load torch
    import torch

_SRT = "sglang.srt"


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
