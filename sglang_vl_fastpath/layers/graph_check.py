"""Compares each of a tower's graphs with the eager tower, before any of them serves."""

import math

import torch

from sglang_vl_fastpath.layers.graphs import TowerGraphs
from sglang_vl_fastpath.ops import buckets
from sglang_vl_fastpath.ops.buckets import Bucket

Grid = list[list[int]]

_LOOSEST = 0.25  # rows that have nothing to do with each other are 1.4 apart


class GraphCheck:
    def __init__(self, graphs: TowerGraphs) -> None:
        self._graphs, self._flow = graphs, graphs.flow
        shape, seeded = (graphs.buckets[-1].patches, graphs.pixel_width), torch.Generator().manual_seed(0)
        noise = torch.randn(shape, generator=seeded, device="cpu", dtype=torch.float32)
        self._noise = noise.to(self._flow.device, self._flow.dtype)
        # Padding can select other kernels, which round differently. How far that carries depends on the
        # weights, so this measures how far one step of rounding in the pixels does.
        step = torch.finfo(self._flow.dtype).eps
        carried = max(self._response(grid, step) for grid in self._grids(graphs.buckets[0]))
        self._tolerance = min(max(2 * step, 1e-5, 3 * carried), _LOOSEST)

    def mismatch(self) -> str | None:
        """Says which graph differs on which grid, if one does."""
        for bucket in self._graphs.buckets:
            for grid in self._grids(bucket):
                pixels, indices = self._pixels(grid), buckets.pack(grid, bucket, self._flow.style)
                replayed, eager = self._graphs.replay(pixels, bucket, indices), self._flow.run(pixels, grid)
                found = _distance(replayed, eager, grid)
                if not found <= self._tolerance:
                    return (
                        f"the graph for {bucket.patches} patches is {found:.3g} from the eager tower on "
                        f"{len(grid)} image(s), and rounding explains {self._tolerance:.3g}"
                    )
        return None

    def is_blind(self) -> bool:
        """Whether a wrong layout would pass, as it does with dummy weights, which hardly attend."""
        grid, merge = self._grids(self._graphs.buckets[0])[1], self._flow.style.merge
        pixels = self._pixels(grid)
        as_one = self._flow.run(pixels, [[1, merge, len(pixels) // merge]])
        return _distance(as_one, self._flow.run(pixels, grid), grid) <= self._tolerance

    def _response(self, grid: Grid, step: float) -> float:
        pixels = self._pixels(grid)
        nudged = self._flow.run(pixels * (1 + step * pixels.flip(1).sign()), grid)
        found = _distance(nudged, self._flow.run(pixels, grid), grid)
        return found if math.isfinite(found) else 0

    def _pixels(self, grid: Grid) -> torch.Tensor:
        """From the end, so that each row differs from the one that the last call left in its place."""
        return self._noise[-sum(map(math.prod, grid)) :]

    def _grids(self, bucket: Bucket) -> list[Grid]:
        """A wide image that nearly fills the bucket, and a tall one before as many small ones as fit."""
        merge = self._flow.style.merge
        blocks = bucket.patches // merge**2
        short, narrow = math.isqrt(blocks // 2), math.isqrt(blocks // 4)
        crowd = [[1, blocks // 3 // narrow * merge, narrow * merge]]
        crowd += [[1, merge, merge]] * min(bucket.frames - 1, blocks // 2)
        while not buckets.fits(crowd, bucket, self._flow.style):
            crowd.pop()
        return [[[1, short * merge, blocks // short * merge]], crowd]


def _distance(ours: torch.Tensor, eager: torch.Tensor, grid: Grid) -> float:
    """The mean over rows, since a few rows of a real tower are so large that they would hide the others.

    The small images, which are one row each, count apart from the first. Rows that overflow in the eager
    tower say nothing about a graph.
    """
    ours, eager = ours.float(), eager.float()
    rows = (ours - eager).norm(dim=1) / eager.norm(dim=1).clamp_min(1e-20)
    rows = rows.masked_fill(~eager.isfinite().all(dim=1), 0)
    groups = rows.split([len(rows) - len(grid) + 1, len(grid) - 1])
    return float(torch.stack([group.mean() for group in groups if len(group)]).max())
