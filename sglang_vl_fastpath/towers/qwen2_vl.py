"""Qwen2-VL's tower."""

from typing import Any

import torch

from sglang_vl_fastpath.common.families import TOWERS
from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import Rotary
from sglang_vl_fastpath.layers.mlps import Mlp, with_quick_gelu
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.towers.flow import PatchedFlow
from sglang_vl_fastpath.towers.hooks import is_as_written
from sglang_vl_fastpath.towers.linears import is_quantised


class Flow(PatchedFlow):
    family = TOWERS["qwen2_vl"]

    @classmethod
    def fused_mlp(cls, mlp: Any) -> Mlp | None:
        stock = cls.stock()
        is_plain = (
            type(mlp) is stock.Qwen2VisionMLP
            and type(mlp.act) is stock.QuickGELU
            and all(is_as_written(stock.QuickGELU, name) for name in ("forward_native", "forward_cuda"))
            and not is_quantised(mlp.fc1)
        )
        return with_quick_gelu if is_plain else None

    def rotary(self, positions: int) -> Rotary:
        angles = self.tower.rotary_pos_emb(positions)
        return angles.cos(), angles.sin()

    def attention_arguments(self, layout: Layout, cos: torch.Tensor, sin: torch.Tensor) -> Arguments:
        arguments = {
            "cu_seqlens": self.host_cu_seqlens(layout.full),
            "position_embeddings": (cos, sin),
            "forward_metadata": self.metadata(layout.full),
        }
        return [arguments] * len(self.tower.blocks)
