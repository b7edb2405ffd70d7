"""What a family's file fills in: the steps of its tower, and the parts that a kernel can take over."""

import sys
from typing import Any, ClassVar, cast

import torch

from sglang_vl_fastpath.common.families import TowerFamily
from sglang_vl_fastpath.layers.flow import Kernels, TowerFlow
from sglang_vl_fastpath.layers.mlps import Mlp
from sglang_vl_fastpath.ops.geometry import Interpolation
from sglang_vl_fastpath.ops.layout import Segments, Style, is_regular
from sglang_vl_fastpath.towers import upstream


class PatchedFlow(TowerFlow):
    family: ClassVar[TowerFamily]
    interpolation: ClassVar[Interpolation | None] = None  # of the position table, if there is one
    takes_lists: ClassVar[bool] = False

    def __init__(self, tower: upstream.Tower, kernels: Kernels, traits: dict[str, bool]) -> None:
        style = self.style_of(tower, traits)
        if kernels.adds_positions and self.interpolation:
            style = style._replace(table=(round(len(self.position_table(tower)) ** 0.5), self.interpolation))
        super().__init__(tower, kernels, style)
        self.traits = traits
        rotary = getattr(tower.rotary_pos_emb, "cos_sin_cache", None)
        self._longest_side = sys.maxsize if rotary is None else len(rotary)

    @classmethod
    def stock(cls) -> upstream.TowerModule:
        return cast(upstream.TowerModule, sys.modules[cls.family.definer.module])

    @classmethod
    def style_of(cls, tower: upstream.Tower, traits: dict[str, bool]) -> Style:
        return Style(tower.spatial_merge_size)

    @classmethod
    def position_table(cls, tower: upstream.Tower) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def why_stock_interpolates(cls, tower: upstream.Tower) -> str | None:
        """Why `position_table` cannot stand for the tower's own lookups on this rank."""
        raise NotImplementedError

    @classmethod
    def fused_mlp(cls, mlp: Any) -> Mlp | None:
        """How a GPU can run this block's MLP, which nobody has hooked, with its activation fused."""
        return None

    def rows(self, grid_thw: object) -> list[list[int]]:
        """The grid's rows, or none if stock would not take it or it is on a device."""
        if isinstance(grid_thw, torch.Tensor):
            usable = grid_thw.is_cpu and grid_thw.dim() == 2 and grid_thw.dtype in (torch.int64, torch.int32)
            return grid_thw.tolist() if usable else []
        return grid_thw if self.takes_lists and isinstance(grid_thw, list) else []

    def uncovered_input(self, x: torch.Tensor, grid: list[list[int]]) -> str | None:
        if not is_regular(grid, self.style.merge):
            return "the grid is irregular, or not an integer tensor on the CPU"
        if x.shape[:-1] != (sum(t * h * w for t, h, w in grid),):
            return "the pixels do not match the grid"
        if max(max(h, w) for _, h, w in grid) > self._longest_side:
            return "the grid is larger than the rotary table"
        return None

    def metadata(self, segments: Segments, **extra: object) -> Any:
        return self.stock().VisionAttentionMetadata(
            cu_seqlens=segments.cu_seqlens,
            seq_lens=segments.seq_lens,
            max_seqlen=segments.max_seqlen,
            **extra,
        )

    def host_cu_seqlens(self, segments: Segments) -> torch.Tensor:
        """Where stock keeps cu_seqlens on the host, so do we: SDPA reads it in every block."""
        if self.device.type == "cpu" or segments.host_cu_seqlens is None:
            return segments.cu_seqlens
        return torch.from_numpy(segments.host_cu_seqlens)
