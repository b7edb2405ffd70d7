"""The tower of Qwen3-VL, Qwen3-VL-MoE and Qwen3.5."""

from typing import Any

import torch

from sglang_vl_fastpath.common.families import TOWERS
from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import Rotary
from sglang_vl_fastpath.layers.mlps import Mlp, with_gelu_in_the_product
from sglang_vl_fastpath.ops import add_pos_embed
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.towers import upstream
from sglang_vl_fastpath.towers.flow import PatchedFlow
from sglang_vl_fastpath.towers.hooks import is_hooked
from sglang_vl_fastpath.towers.linears import is_quantised, is_sharded


class Flow(PatchedFlow):
    family = TOWERS["qwen3_vl"]
    interpolation = "bilinear"
    takes_lists = True

    @classmethod
    def position_table(cls, tower: upstream.Tower) -> torch.Tensor:
        return tower.pos_embed.weight[: tower.num_grid_per_side**2]

    @classmethod
    def why_stock_interpolates(cls, tower: upstream.Tower) -> str | None:
        embedding = tower.pos_embed
        if type(embedding) is not cls.stock().VocabParallelEmbedding or is_hooked(embedding):
            return "the position table is hooked or replaced"
        if embedding.tp_size > 1:  # stock's lookups all-reduce, and every rank must make them
            return "the position table is sharded across ranks"
        return "the position table is quantised" if is_quantised(embedding) else None

    @classmethod
    def fused_mlp(cls, mlp: Any) -> Mlp | None:
        stock = cls.stock()
        is_plain = (
            type(mlp) is stock.Qwen3_VisionMLP
            and type(mlp.act) is type(stock.ACT2FN["gelu_pytorch_tanh"])
            and type(first := mlp.linear_fc1) is stock.ColumnParallelLinear
            and first.bias is not None
            and not (first.skip_bias_add or is_quantised(first) or is_sharded(first))
        )
        return with_gelu_in_the_product if is_plain else None

    def rotary(self, positions: int) -> Rotary:
        return self.tower.rotary_pos_emb.get_cos_sin(positions)

    def embed(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        if self.kernels.adds_positions:
            return add_pos_embed(x, self.position_table(self.tower), layout)
        if self.tower._use_vectorized_pos_embed(len(layout.grid)):
            return x.add_(self.tower.fast_pos_embed_interpolate_vectorized(layout.grid))
        return x.add_(self.tower.fast_pos_embed_interpolate_from_list(layout.grid))

    def attention_arguments(self, layout: Layout, cos: torch.Tensor, sin: torch.Tensor) -> Arguments:
        extra: dict[str, Any] = {"flashinfer_max_seqlen": 0}
        if self.traits["sdpa_takes_host_lengths"] and self.stock().get_mm().mm_attention_backend == "sdpa":
            assert layout.full.host_cu_seqlens is not None
            extra["actual_seq_lengths_cpu"] = layout.full.host_cu_seqlens[1:].tolist()
        arguments = {
            "cu_seqlens": layout.full.cu_seqlens,
            "rotary_pos_emb_cos": cos,
            "rotary_pos_emb_sin": sin,
            "forward_metadata": self.metadata(layout.full, **extra),
            **dict.fromkeys(("output_ws", "max_seqlen", "sequence_lengths")),
        }
        return [arguments] * len(self.tower.blocks)

    def tap(self, index: int, x: torch.Tensor, tapped: list[torch.Tensor]) -> None:
        if index in self.tower.deepstack_visual_indexes:
            tapped.append(self.tower.deepstack_merger_list[len(tapped)](x))

    def merge(self, x: torch.Tensor, layout: Layout, tapped: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([self.tower.merger(x), *tapped], dim=1)
