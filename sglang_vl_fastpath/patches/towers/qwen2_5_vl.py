"""Qwen2.5-VL's tower, whose patches pass through the blocks in window order."""

from typing import Any

import torch

from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import per_patch
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.patches.families import TOWERS
from sglang_vl_fastpath.patches.towers.adapter import PatchedFlow


class Flow(PatchedFlow):
    family = TOWERS["qwen2_5_vl"]

    def layout_options(self) -> dict[str, Any]:
        return {
            "window": self.tower.window_size // self.tower.spatial_merge_size // self.tower.patch_size,
            "leading_zeros": 2,
            "attend_across_frames": self.patch.traits["attention_spans_video"],
        }

    def embed(self, x: torch.Tensor, grid: list[list[int]], layout: Layout) -> torch.Tensor:
        assert layout.window_order is not None
        return x.view(len(layout.window_order), -1).index_select(0, layout.window_order).view(x.shape)

    def attention_arguments(self, layout: Layout) -> Arguments:
        assert layout.windowed is not None
        # Stock rounds the angles to the model's type before it takes cos and sin.
        angles = self.tower.rotary_pos_emb(torch.arange(layout.longest_side, device=self.device)).to(
            self.dtype
        )
        rotary = (per_patch(angles.cos(), layout), per_patch(angles.sin(), layout))
        full, windowed = (
            {
                "cu_seqlens": segments.cu_seqlens,
                "position_embeddings": rotary,
                "output_ws": None,
                "forward_metadata": self.metadata(segments),
            }
            for segments in (layout.full, layout.windowed)
        )
        full_blocks = self.tower.fullatt_block_indexes
        if isinstance(full_blocks, torch.Tensor):
            full_blocks = full_blocks.tolist()
        return [full if index in full_blocks else windowed for index in range(len(self.tower.blocks))]

    def merge(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self.tower.merger(x).index_select(0, layout.window_inverse)
