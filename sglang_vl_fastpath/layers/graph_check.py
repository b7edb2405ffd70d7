"""Compares each of a tower's graphs with the eager tower, before any of them serves."""

import math

import torch

from sglang_vl_fastpath.layers.graphs import TowerGraphs
from sglang_vl_fastpath.ops import buckets
from sglang_vl_fastpath.ops.buckets import Bucket

_LOOSEST = 0.25  # rows that have nothing to do with each other are 1.4 apart


def mismatch(graphs: TowerGraphs) -> str | None:
    """Says which graph differs on which grid, if one does."""
    flow = graphs.flow
    shape, seeded = (graphs.buckets[-1].patches, graphs.pixel_width), torch.Generator().manual_seed(0)
    noise = torch.randn(shape, generator=seeded, device="cpu", dtype=torch.float32).to(
        flow.device, flow.dtype
    )
    tolerance = _tolerance(graphs, noise)
    for bucket in graphs.buckets:
        for grid in _grids(bucket, flow.style.merge):
            pixels = noise[-_patches(grid) :]  # from the end, so that each row differs from the last call's
            replayed = graphs.replay(pixels, bucket, buckets.pack(grid, bucket, flow.style))
            if not (found := _distance(replayed, flow.run(pixels, grid))) <= tolerance:
                return (
                    f"the graph for {bucket.patches} patches is {found:.3g} from the eager tower on "
                    f"{len(grid)} image(s), and rounding explains {tolerance:.3g}"
                )
    return None


def _tolerance(graphs: TowerGraphs, noise: torch.Tensor) -> float:
    """Padding can select other kernels, which round differently. How far that carries depends on the weights.

    So this measures how far one step of rounding in the pixels carries.
    """
    flow, step = graphs.flow, torch.finfo(noise.dtype).eps
    grid = _grids(graphs.buckets[0], flow.style.merge)[0]
    pixels = noise[: _patches(grid)]
    nudged = pixels * (1 + step * pixels.flip(1).sign())
    carried = _distance(flow.run(nudged, grid), flow.run(pixels, grid))
    return min(max(2 * step, 1e-5, 3 * carried), _LOOSEST)


def _grids(bucket: Bucket, merge: int) -> list[list[list[int]]]:
    """One wide image that nearly fills the bucket, and a tall one among small ones that leave it padding."""
    blocks = bucket.patches // merge**2
    short, narrow = math.isqrt(blocks // 2), math.isqrt(blocks // 4)
    small = [[1, merge, merge]] * min(bucket.frames // 8, 32)
    tall = [1, blocks // 2 // narrow * merge, narrow * merge]
    return [[[1, short * merge, blocks // short * merge]], [[1, merge, 2 * merge], tall, *small]]


def _patches(grid: list[list[int]]) -> int:
    return sum(map(math.prod, grid))


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The mean over rows, since a few rows of a real tower are so large that they would hide the others."""
    a, b = a.float(), b.float()
    return float(((a - b).norm(dim=1) / b.norm(dim=1).clamp_min(1e-20)).mean())
