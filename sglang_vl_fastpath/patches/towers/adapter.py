"""What all tower adapters share: whether a call is covered, and which optional patches join it."""

import sys
from typing import Any, ClassVar, cast

import torch

from sglang_vl_fastpath.layers.flow import TowerFlow
from sglang_vl_fastpath.ops import pos_embed
from sglang_vl_fastpath.ops.geometry import TAPS, Interpolation
from sglang_vl_fastpath.ops.kernel import FLOAT_TYPES, is_dense
from sglang_vl_fastpath.ops.layout import Segments, is_regular
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import TowerFamily
from sglang_vl_fastpath.patches.towers import norms
from sglang_vl_fastpath.patches.towers.hooks import has_global_hooks, is_hooked

# The back ends that need nothing but cu_seqlens, seq_lens and max_seqlen.
_BACKENDS = frozenset(
    f"Vision{name}Attention" for name in ("Sdpa", "Triton", "Flash3", "Flash4", "Aiter", "AMX")
)


def _bypassed_by_settings(tower: upstream.Tower) -> str | None:
    if load(upstream.Environment).envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get() or vars(tower).get("enable_cg"):
        return "ViT graph mode is on"
    # Someone may have replaced the block, and with it these attributes.
    backend = type(getattr(getattr(tower.blocks[0], "attn", None), "qkv_backend", None)).__name__
    return None if backend in _BACKENDS else f"{backend} is not covered"


class PatchedFlow(TowerFlow):
    """A family's flow. Its `forward` and `built` are the adapters that the records name."""

    family: ClassVar[TowerFamily]
    interpolation: ClassVar[Interpolation | None] = None  # of the position table, if there is one
    takes_lists: ClassVar[bool] = False

    def __init__(self, tower: upstream.Tower, patch: AppliedPatch) -> None:
        super().__init__(tower)
        self.patch = patch
        self.stock = cast(upstream.TowerModule, sys.modules[self.family.module])
        self.table: torch.Tensor | None = None  # None leaves interpolation to stock

    @classmethod
    def built(cls, site: Site, tower: upstream.Tower, *args: object, **kwargs: object) -> Any:
        """Compile kernels when the tower is built or moved, so that no request waits for them."""
        result = site.original(tower, *args, **kwargs)
        if type(tower) is site.owner and len(tower.blocks):
            if reason := _bypassed_by_settings(tower):
                site.patch.warn(reason)
            if norm_patch := site.patch.sibling(f"{cls.family.name}_norm"):
                norms.build_kernel(tower.blocks[0].norm1, norm_patch)
            on_cpu = tower.device.type == "cpu" and tower.dtype in FLOAT_TYPES
            if on_cpu and cls.interpolation and site.patch.sibling(f"{cls.family.name}_pos_embed"):
                pos_embed.CPU_KERNEL.build(tower.dtype, TAPS[cls.interpolation])
        return result

    @classmethod
    def forward(cls, site: Site, tower: upstream.Tower, x: torch.Tensor, grid_thw: object) -> torch.Tensor:
        if torch.compiler.is_compiling() or not site.patch.ready():
            return site.original(tower, x, grid_thw)
        if type(tower) is not site.owner:
            reason: str | None = f"{type(tower).__name__} is a subclass"
        else:
            flow, grid = cls(tower, site.patch), cls._rows(grid_thw)
            reason = flow._uncovered_tower() or flow.uncovered_input(x, grid)
        if reason:
            site.patch.step_aside(reason)
            return site.original(tower, x, grid_thw)
        site.patch.ran()
        if norm_patch := site.patch.sibling(f"{cls.family.name}_norm"):
            flow.add_norm = norms.choose(flow.norms(), flow.dtype, flow.device, norm_patch)
        flow.table = flow._choose_table()
        return flow.run(x, grid)

    def norms(self) -> list[Any]:
        """The norms that the fused path runs."""
        return [block._modules[name] for block in self.tower.blocks for name in ("norm1", "norm2")]

    def position_table(self) -> torch.Tensor | str:
        """The whole table on this rank, or why stock must interpolate it."""
        raise NotImplementedError

    def uncovered_input(self, x: torch.Tensor, grid: list[list[int]]) -> str | None:
        if not is_regular(grid, self.tower.spatial_merge_size):
            return "the grid is irregular, or not an integer tensor on the CPU"
        if x.dim() != 2 or len(x) != sum(t * h * w for t, h, w in grid):
            return "the pixels do not match the grid"
        rotary = getattr(self.tower.rotary_pos_emb, "cos_sin_cache", None)
        if rotary is not None and max(max(h, w) for _, h, w in grid) > len(rotary):
            return "the grid is larger than the rotary table"
        return None

    def layout_options(self) -> dict[str, Any]:
        return {} if self.table is None else {"table": (round(len(self.table) ** 0.5), self.interpolation)}

    def metadata(self, segments: Segments, **extra: object) -> Any:
        return self.stock.VisionAttentionMetadata(
            cu_seqlens=segments.cu_seqlens,
            seq_lens=segments.seq_lens,
            max_seqlen=segments.max_seqlen,
            **extra,
        )

    def host_cu_seqlens(self, segments: Segments) -> torch.Tensor:
        """Where stock keeps cu_seqlens on the host, so do we: SDPA reads it in every block."""
        return (
            segments.cu_seqlens if self.device.type == "cpu" else torch.from_numpy(segments.host_cu_seqlens)
        )

    @classmethod
    def _rows(cls, grid_thw: object) -> list[list[int]]:
        """The grid's rows, or none if stock would not take it or it is on a device."""
        if isinstance(grid_thw, torch.Tensor):
            usable = grid_thw.is_cpu and grid_thw.dim() == 2 and grid_thw.dtype in (torch.int64, torch.int32)
            return grid_thw.tolist() if usable else []
        return grid_thw if cls.takes_lists and isinstance(grid_thw, list) else []

    def _uncovered_tower(self) -> str | None:
        tower = self.tower
        if (
            self.device.type not in ("cpu", "cuda")
            or getattr(self.stock, "_is_npu", False)
            or self.stock.is_npu()
        ):
            return "the device is not a CPU, CUDA or ROCm"
        if torch.is_autocast_enabled(self.device.type):
            return "autocast is on"
        block_class = getattr(self.stock, self.family.block_class)
        if {type(block) for block in tower.blocks} != {block_class}:
            return "a block is of another class"
        if reason := _bypassed_by_settings(tower):
            return reason
        if has_global_hooks() or any(map(is_hooked, (*tower.blocks, *self.norms()))):
            return "a block or a norm is hooked"
        if any(callable(vars(tower).get(name)) for name in vars(type(tower)) if name != "forward"):
            return "a method of the tower is hooked"
        return None

    def _choose_table(self) -> torch.Tensor | None:
        if self.interpolation is None or not (patch := self.patch.sibling(f"{self.family.name}_pos_embed")):
            return None
        table = self.position_table()
        if torch.is_grad_enabled():
            patch.step_aside("gradients are on")
        elif isinstance(table, str):
            patch.step_aside(table)
        elif self.dtype not in FLOAT_TYPES or not is_dense(table, table.shape, self.dtype, self.device):
            patch.step_aside("the position table differs from the tower in type or device")
        elif round(len(table) ** 0.5) ** 2 != len(table):
            patch.step_aside("the position table is not square")
        elif table.is_cpu and not pos_embed.CPU_KERNEL.is_built(self.dtype, TAPS[self.interpolation]):
            patch.step_aside("its kernel was not built with the tower")
        else:
            patch.ran()
            return table
        return None
