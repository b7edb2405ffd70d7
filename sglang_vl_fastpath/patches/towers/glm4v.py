"""The tower of GLM-4.1V and GLM-4.5V."""

import torch

from sglang_vl_fastpath.layers.add_norm import Norm, with_our_kernel
from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import per_patch
from sglang_vl_fastpath.ops import add_pos_embed
from sglang_vl_fastpath.ops.kernel import is_dense
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.patches.families import TOWERS
from sglang_vl_fastpath.patches.towers import norms
from sglang_vl_fastpath.patches.towers.adapter import PatchedFlow
from sglang_vl_fastpath.patches.towers.hooks import is_hooked


class Flow(PatchedFlow):
    family = TOWERS["glm4v"]
    interpolation = "bicubic"

    def uncovered_input(self, x: torch.Tensor, grid: list[list[int]]) -> str | None:
        reason = super().uncovered_input(x, grid)
        return reason or (
            "the grid has more than one frame in a row" if any(t > 1 for t, _, _ in grid) else None
        )

    def position_table(self) -> torch.Tensor | str:
        embeddings = self.tower.embeddings
        if type(embeddings) is not self.stock.Glm4vVisionEmbeddings or is_hooked(embeddings):
            return "the position table is hooked or replaced"
        return embeddings.position_embedding.weight

    def embed(self, x: torch.Tensor, grid: list[list[int]], layout: Layout) -> torch.Tensor:
        x = self._normalize(self.tower.post_conv_layernorm, x)
        if self.table is not None:
            return add_pos_embed(x, self.table, layout)
        rows, columns = layout.coordinates[:, 0], layout.coordinates[:, 1]
        lengths = [h * w for _, h, w in grid]
        return self.tower.embeddings(x, lengths, torch.tensor(grid), rows, columns).contiguous()

    def attention_arguments(self, layout: Layout) -> Arguments:
        cos, sin = self.tower.rotary_pos_emb.get_cos_sin(layout.longest_side)
        arguments = {
            "cu_seqlens": self.host_cu_seqlens(layout.full),
            "rotary_pos_emb_cos": per_patch(cos, layout),
            "rotary_pos_emb_sin": per_patch(sin, layout),
            "forward_metadata": self.metadata(layout.full),
        }
        return [arguments] * len(self.tower.blocks)

    def merge(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        x = self._normalize(self.tower.post_layernorm, x)
        blocks = x.view(-1, layout.merge, layout.merge, x.shape[-1]).permute(0, 3, 1, 2)
        return self.tower.merger(self.tower.downsample(blocks).view(len(blocks), -1))

    def _normalize(self, norm: Norm, x: torch.Tensor) -> torch.Tensor:
        """The two norms outside the blocks use the blocks' kernel where it is ours."""
        plain = type(norm) is self.stock.Glm4vRMSNorm and not is_hooked(norm) and norms.is_usual(norm)
        if (
            self.add_norm is with_our_kernel
            and plain
            and is_dense(norm.weight, x.shape[-1:], x.dtype, x.device)
        ):
            return with_our_kernel(norm, x, None)[0]
        return norm(x)
