"""Qwen2-VL's tower."""

from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import per_patch
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.patches.towers.adapter import PatchedTower


class Tower(PatchedTower):
    family = "qwen2_vl"
    block_class = "Qwen2VisionBlock"

    def attention_arguments(self, layout: Layout) -> Arguments:
        angles = self.tower.rotary_pos_emb(layout.longest_side)
        arguments = {
            "cu_seqlens": self.host_cu_seqlens(layout.full),
            "position_embeddings": (per_patch(angles.cos(), layout), per_patch(angles.sin(), layout)),
            "forward_metadata": self.metadata(layout.full),
        }
        return [arguments] * len(self.tower.blocks)
