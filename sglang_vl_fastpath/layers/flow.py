"""The flow that all vision towers share: lay out, embed, blocks, merge."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from sglang_vl_fastpath.layers.add_norm import AddNorm
from sglang_vl_fastpath.layers.blocks import Arguments, run_blocks, run_fused_blocks
from sglang_vl_fastpath.ops.layout import Layout, vision_layout


class TowerFlow(ABC):
    """One forward of `tower`. A family fills in the steps in which it differs."""

    def __init__(self, tower: Any) -> None:
        self.tower = tower
        self.device: torch.device = tower.device
        self.dtype: torch.dtype = tower.dtype
        self.add_norm: AddNorm | None = None  # None calls each block as it is

    def run(self, pixels: torch.Tensor, grid: list[list[int]]) -> torch.Tensor:
        layout = vision_layout(grid, self.tower.spatial_merge_size, self.device, **self.layout_options())
        patches = self.tower.patch_embed(pixels.to(device=self.device, dtype=self.dtype, non_blocking=True))
        x = self.embed(patches.contiguous(), grid, layout)
        arguments = self.attention_arguments(layout)
        if self.add_norm is None:
            x = run_blocks(self.tower.blocks, x, arguments, self.tap)
        else:
            x = run_fused_blocks(self.tower.blocks, x, arguments, self.tap, self.add_norm)
        return self.merge(x, layout)

    def layout_options(self) -> dict[str, Any]:
        return {}

    def embed(self, x: torch.Tensor, grid: list[list[int]], layout: Layout) -> torch.Tensor:
        return x

    @abstractmethod
    def attention_arguments(self, layout: Layout) -> Arguments: ...

    def tap(self, index: int, x: torch.Tensor) -> None:  # noqa: B027 (optional)
        """Sees the output of block `index`, which may be overwritten afterwards."""

    def merge(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self.tower.merger(x)


def per_patch(table: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Spread a rotary table (position, head / 4) over the patches, at the full width of a head."""
    return table.index_select(0, layout.coordinates.view(-1)).view(layout.patches, -1)
