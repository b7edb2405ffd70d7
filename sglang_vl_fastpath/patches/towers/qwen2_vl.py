"""Qwen2-VL's tower."""

from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import per_patch
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.patches.families import TOWERS
from sglang_vl_fastpath.patches.towers.adapter import PatchedFlow


class Flow(PatchedFlow):
    family = TOWERS["qwen2_vl"]

    def attention_arguments(self, layout: Layout) -> Arguments:
        angles = self.tower.rotary_pos_emb(layout.longest_side)
        arguments = {
            "cu_seqlens": self.host_cu_seqlens(layout.full),
            "position_embeddings": (per_patch(angles.cos(), layout), per_patch(angles.sin(), layout)),
            "forward_metadata": self.metadata(layout.full),
        }
        return [arguments] * len(self.tower.blocks)
