"""The tower of GLM-4.1V, GLM-4.5V and GLM-4.6V."""

from collections.abc import Callable
from typing import ClassVar

import torch

from sglang_vl_fastpath.common.families import TOWERS
from sglang_vl_fastpath.layers import add_norm
from sglang_vl_fastpath.layers.blocks import Arguments
from sglang_vl_fastpath.layers.flow import Kernels, Rotary
from sglang_vl_fastpath.ops import add_pos_embed
from sglang_vl_fastpath.ops.geometry import Interpolation
from sglang_vl_fastpath.ops.kernel import is_dense
from sglang_vl_fastpath.ops.layout import Layout
from sglang_vl_fastpath.towers import upstream
from sglang_vl_fastpath.towers.flow import PatchedFlow
from sglang_vl_fastpath.towers.hooks import is_hooked
from sglang_vl_fastpath.towers.kernels import is_usual


class Flow(PatchedFlow):
    family = TOWERS["glm4v"]
    interpolation: ClassVar[Interpolation | None] = "bicubic"

    def __init__(self, tower: upstream.Tower, kernels: Kernels, traits: dict[str, bool]) -> None:
        super().__init__(tower, kernels, traits)
        self._first_norm = self._outer_norm(tower.post_conv_layernorm)
        self._last_norm = self._outer_norm(tower.post_layernorm)

    @classmethod
    def position_table(cls, tower: upstream.Tower) -> torch.Tensor:
        return tower.embeddings.position_embedding.weight

    @classmethod
    def why_stock_interpolates(cls, tower: upstream.Tower) -> str | None:
        is_plain = type(tower.embeddings) is cls.stock().Glm4vVisionEmbeddings and not is_hooked(
            tower.embeddings
        )
        return None if is_plain else "the position table is hooked or replaced"

    def uncovered_input(self, x: torch.Tensor, grid: list[list[int]]) -> str | None:
        reason = super().uncovered_input(x, grid)
        return reason or (
            "the grid has more than one frame in a row" if any(t > 1 for t, _, _ in grid) else None
        )

    def rotary(self, positions: int) -> Rotary:
        return self.tower.rotary_pos_emb.get_cos_sin(positions)

    def embed(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        x = self._first_norm(x)
        if self.kernels.adds_positions:
            return add_pos_embed(x, self.position_table(self.tower), layout)
        rows, columns = layout.coordinates[:, 0], layout.coordinates[:, 1]
        lengths = [h * w for _, h, w in layout.grid]
        return self.tower.embeddings(x, lengths, torch.tensor(layout.grid), rows, columns).contiguous()

    def attention_arguments(self, layout: Layout, cos: torch.Tensor, sin: torch.Tensor) -> Arguments:
        arguments = {
            "cu_seqlens": self.host_cu_seqlens(layout.full),
            "rotary_pos_emb_cos": cos,
            "rotary_pos_emb_sin": sin,
            "forward_metadata": self.metadata(layout.full),
        }
        return [arguments] * len(self.tower.blocks)

    def merge(self, x: torch.Tensor, layout: Layout, tapped: list[torch.Tensor]) -> torch.Tensor:
        x = self._last_norm(x)
        blocks = x.view(-1, layout.merge, layout.merge, x.shape[-1]).permute(0, 3, 1, 2)
        return self.tower.merger(self.tower.downsample(blocks).view(len(blocks), -1))

    def _outer_norm(self, norm: add_norm.Norm) -> Callable[[torch.Tensor], torch.Tensor]:
        """The two norms outside the blocks use the blocks' kernel where it is ours."""
        fused, row = self.kernels.add_norm, self.tower.patch_embed.proj.weight.shape[:1]
        is_plain = type(norm) is self.stock().Glm4vRMSNorm and not is_hooked(norm) and is_usual(norm)
        if fused in add_norm.OURS and is_plain and is_dense(norm.weight, row, self.dtype, self.device):
            return lambda x: fused(norm, x, None)[0]
        return norm
