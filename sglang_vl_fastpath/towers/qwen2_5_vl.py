"""Qwen2.5-VL's tower, whose patches pass through the blocks in window order."""

import torch

from sglang_vl_fastpath.common.families import TOWERS
from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import Kernels, Rotary
from sglang_vl_fastpath.ops.layout import Layout, Style
from sglang_vl_fastpath.towers import upstream
from sglang_vl_fastpath.towers.flow import PatchedFlow


class Flow(PatchedFlow):
    family = TOWERS["qwen2_5_vl"]

    def __init__(self, tower: upstream.Tower, kernels: Kernels, traits: dict[str, bool]) -> None:
        super().__init__(tower, kernels, traits)
        indexes = tower.fullatt_block_indexes
        self._full_blocks = indexes.tolist() if isinstance(indexes, torch.Tensor) else indexes

    @classmethod
    def style_of(cls, tower: upstream.Tower, traits: dict[str, bool]) -> Style:
        return Style(
            tower.spatial_merge_size,
            window=tower.window_size // tower.spatial_merge_size // tower.patch_size,
            leading_zeros=2,
            attend_across_frames=traits["attention_spans_video"],
        )

    def rotary(self, positions: int) -> Rotary:
        angles = self.tower.rotary_pos_emb(torch.arange(positions, device=self.device))
        if not self.kernels.wide_angles:  # stock rounds them before it takes cos and sin
            angles = angles.to(self.dtype)
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)

    def embed(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        assert layout.window_order is not None
        return x.view(len(layout.window_order), -1).index_select(0, layout.window_order).view(x.shape)

    def attention_arguments(self, layout: Layout, cos: torch.Tensor, sin: torch.Tensor) -> Arguments:
        assert layout.windowed is not None
        full, windowed = (
            {
                "cu_seqlens": segments.cu_seqlens,
                "position_embeddings": (cos, sin),
                "output_ws": None,
                "forward_metadata": self.metadata(segments),
            }
            for segments in (layout.full, layout.windowed)
        )
        return [full if index in self._full_blocks else windowed for index in range(len(self.tower.blocks))]

    def merge(self, x: torch.Tensor, layout: Layout, tapped: list[torch.Tensor]) -> torch.Tensor:
        return self.tower.merger(x).index_select(0, layout.window_inverse)
