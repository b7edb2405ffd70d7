"""The flow that all vision towers share: lay out, embed, blocks, merge."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.layers.add_norm import AddNorm
from sglang_vl_fastpath.layers.blocks import Arguments, run_blocks, run_fused_blocks
from sglang_vl_fastpath.layers.mlps import Mlp
from sglang_vl_fastpath.ops.layout import Layout, Style, vision_layout

Rotary = tuple[torch.Tensor, torch.Tensor]  # cos and sin


class Kernels(NamedTuple):
    """What runs in place of the tower's own code. The defaults leave each step to it."""

    add_norm: AddNorm | None = None
    mlp: Mlp | None = None  # only with `add_norm`
    adds_positions: bool = False
    wide_angles: bool = False  # cos and sin are taken in float32


class TowerFlow(ABC):
    """The forward of `tower`. A family fills in the steps in which it differs. It keeps nothing of a call."""

    def __init__(self, tower: Any, kernels: Kernels, style: Style) -> None:
        self.tower, self.kernels, self.style = tower, kernels, style
        self.device: torch.device = tower.device
        self.dtype: torch.dtype = tower.dtype

    def run(self, pixels: torch.Tensor, grid: Sequence[Sequence[int]]) -> torch.Tensor:
        layout = self.prepare(grid)
        pixels = pixels.to(device=self.device, dtype=self.dtype, non_blocking=True)
        return self.compute(pixels, layout, self.rotary(layout.longest_side))

    def prepare(self, grid: Sequence[Sequence[int]]) -> Layout:
        """The host's work, which ends in one upload."""
        return vision_layout(grid, device=self.device, **self.style._asdict())

    def compute(self, pixels: torch.Tensor, layout: Layout, rotary: Rotary) -> torch.Tensor:
        """The device's work: no sync, no upload, and no branch on a tensor's values.

        The one exception is a position table that the tower's own code interpolates.
        """
        blocks, tapped = self.tower.blocks, list[torch.Tensor]()

        def tap(index: int, x: torch.Tensor) -> None:
            self.tap(index, x, tapped)

        x = self.embed(self.tower.patch_embed(pixels).contiguous(), layout)
        arguments = self.attention_arguments(
            layout, _per_patch(rotary[0], layout), _per_patch(rotary[1], layout)
        )
        if self.kernels.add_norm is None:
            x = run_blocks(blocks, x, arguments, tap)
        else:
            x = run_fused_blocks(blocks, x, arguments, tap, self.kernels.add_norm, self.kernels.mlp)
        return self.merge(x, layout, tapped)

    @abstractmethod
    def rotary(self, positions: int) -> Rotary:
        """The tables (position, head / 4) for the first `positions` rows or columns."""

    def embed(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        return x

    @abstractmethod
    def attention_arguments(self, layout: Layout, cos: torch.Tensor, sin: torch.Tensor) -> Arguments: ...

    def tap(self, index: int, x: torch.Tensor, tapped: list[torch.Tensor]) -> None:  # noqa: B027 (optional)
        """Sees the output of block `index`, which may be overwritten afterwards, and may add to `tapped`."""

    def merge(self, x: torch.Tensor, layout: Layout, tapped: list[torch.Tensor]) -> torch.Tensor:
        return self.tower.merger(x)


def _per_patch(table: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Spread a rotary table over the patches, at the full width of a head."""
    return table.index_select(0, layout.coordinates.view(-1)).view(layout.patches, -1)
