"""The tower of Qwen3-VL, Qwen3-VL-MoE and Qwen3.5."""

from typing import Any

import torch

from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import per_patch
from sglang_vl_fastpath.ops import add_pos_embed
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import TOWERS
from sglang_vl_fastpath.patches.towers.adapter import PatchedFlow
from sglang_vl_fastpath.patches.towers.hooks import is_hooked


class Flow(PatchedFlow):
    family = TOWERS["qwen3_vl"]
    interpolation = "bilinear"
    takes_lists = True

    def __init__(self, tower: upstream.Tower, patch: AppliedPatch) -> None:
        super().__init__(tower, patch)
        self.deepstack: list[torch.Tensor] = []

    def position_table(self) -> torch.Tensor | str:
        embedding = self.tower.pos_embed
        if type(embedding) is not self.stock.VocabParallelEmbedding or is_hooked(embedding):
            return "the position table is hooked or replaced"
        if embedding.tp_size > 1:  # stock's lookups all-reduce, and every rank must make them
            return "the position table is sharded across ranks"
        if type(embedding.quant_method).__name__ != "UnquantizedEmbeddingMethod":
            return "the position table is quantised"
        return embedding.weight[: self.tower.num_grid_per_side**2]

    def embed(self, x: torch.Tensor, grid: list[list[int]], layout: Layout) -> torch.Tensor:
        if self.table is not None:
            return add_pos_embed(x, self.table, layout)
        if self.tower._use_vectorized_pos_embed(len(grid)):
            return x.add_(self.tower.fast_pos_embed_interpolate_vectorized(grid))
        return x.add_(self.tower.fast_pos_embed_interpolate_from_list(grid))

    def attention_arguments(self, layout: Layout) -> Arguments:
        extra: dict[str, Any] = {"flashinfer_max_seqlen": 0}
        if (
            self.patch.traits["sdpa_takes_host_lengths"]
            and self.stock.get_mm().mm_attention_backend == "sdpa"
        ):
            extra["actual_seq_lengths_cpu"] = layout.full.host_cu_seqlens[1:].tolist()
        cos, sin = self.tower.rotary_pos_emb.get_cos_sin(layout.longest_side)
        arguments = {
            "cu_seqlens": layout.full.cu_seqlens,
            "rotary_pos_emb_cos": per_patch(cos, layout),
            "rotary_pos_emb_sin": per_patch(sin, layout),
            "forward_metadata": self.metadata(layout.full, **extra),
            **dict.fromkeys(("output_ws", "max_seqlen", "sequence_lengths")),
        }
        return [arguments] * len(self.tower.blocks)

    def tap(self, index: int, x: torch.Tensor) -> None:
        if index in self.tower.deepstack_visual_indexes:
            self.deepstack.append(self.tower.deepstack_merger_list[len(self.deepstack)](x))

    def merge(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        return torch.cat([self.tower.merger(x), *self.deepstack], dim=1)
