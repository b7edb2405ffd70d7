"""Layouts of a fixed size, so that one captured graph serves every grid that fits it.

A bucket's indices are one int32 buffer. The real patches come first. The padding after them has position 0,
keeps its place in the window order, and attends within segments of its own. Unused segments are empty.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from sglang_vl_fastpath.ops import geometry
from sglang_vl_fastpath.ops.cache import geometry_cache
from sglang_vl_fastpath.ops.layout import Layout, Segments, Style, vision_layout
from sglang_vl_fastpath.ops.upload import aligned

Grid = tuple[tuple[int, ...], ...]

USUAL_FRAMES = 16


class Bucket(NamedTuple):
    """The most that it holds of each."""

    patches: int
    frames: int
    windows: int  # those of the padding included; 0 for a tower without any


def buckets_for(sizes: Iterable[int], style: Style, any_frames: bool) -> list[Bucket]:
    """In the order in which to try them. Each size has one for usual grids, and one for the worst.

    Attention pays for empty segments too, so the first has few. Without `any_frames`, so has the second.
    """
    buckets = []
    for size in sorted(sizes):
        blocks = size // style.merge**2
        few = min(USUAL_FRAMES, blocks)
        many = blocks if any_frames else few
        usual = worst = 0
        if style.window:
            # A strip that is one block high has the most windows. Each frame and the padding may add one.
            worst = min(blocks // style.window + many + 1, blocks)
            usual = min(2 * -(-blocks // style.window**2) + 4, worst)
        patches = blocks * style.merge**2
        buckets += [Bucket(patches, few, usual), Bucket(patches, many, worst)]
    return list(dict.fromkeys(buckets))


def fits(grid: Sequence[Sequence[int]], bucket: Bucket, style: Style) -> bool:
    padding = bucket.patches - sum(t * h * w for t, h, w in grid)
    frames = len(grid) if style.attend_across_frames else sum(t for t, _, _ in grid)
    if padding < 0 or frames > bucket.frames:
        return False
    if not style.window:
        return True
    side = style.window * style.merge
    return (
        sum(t * -(-h // side) * -(-w // side) for t, h, w in grid) - (-padding // side**2) <= bucket.windows
    )


def words(bucket: Bucket, style: Style) -> int:
    """The length of the bucket's buffer."""
    return sum(map(aligned, _sizes(bucket, style).values()))


def padded_layout(buffer: torch.Tensor, bucket: Bucket, style: Style) -> Layout:
    """Views of `buffer`, and bounds that hold for whichever grid is packed into it."""
    parts = {name: buffer[place] for name, place in _places(bucket, style).items()}
    windowed = None
    if style.window:
        windowed = Segments(parts["windowed"], parts["windowed lengths"], (style.window * style.merge) ** 2)
    return Layout(
        runs=[],
        merge=style.merge,
        patches=bucket.patches,
        longest_side=bucket.patches // style.merge,
        coordinates=parts["coordinates"].view(-1, 4),
        full=Segments(parts["full"], parts["full lengths"], bucket.patches),
        windowed=windowed,
        window_order=parts.get("order"),
        window_inverse=parts.get("inverse"),
        table=style.table,
        taps={name: parts[name] for name in ("cells", "cell weights") if name in parts},
    )


@geometry_cache
def smallest_fit(grid: Grid, buckets: tuple[Bucket, ...], style: Style) -> tuple[Bucket, np.ndarray] | None:
    """The first of `buckets` that the grid fits, and the contents of its buffer."""
    bucket = next((bucket for bucket in buckets if fits(grid, bucket, style)), None)
    return bucket and (bucket, pack(grid, bucket, style))


def pack(grid: Sequence[Sequence[int]], bucket: Bucket, style: Style) -> np.ndarray:
    if not fits(grid, bucket, style):
        raise ValueError(f"the grid {grid} does not fit {bucket}")
    real = vision_layout(grid, **style._asdict())
    buffer = np.zeros(words(bucket, style), np.int32)
    parts = {name: buffer[place] for name, place in _places(bucket, style).items()}
    parts["coordinates"][: 4 * real.patches] = real.coordinates.numpy().ravel()
    _pad_segments(parts["full"], parts["full lengths"], real.full, bucket.patches, bucket.patches)
    if style.window:
        assert real.windowed and real.window_order is not None and real.window_inverse is not None
        most = (style.window * style.merge) ** 2
        _pad_segments(parts["windowed"], parts["windowed lengths"], real.windowed, bucket.patches, most)
        for name, blocks in (("order", real.window_order), ("inverse", real.window_inverse)):
            parts[name][:] = np.arange(len(parts[name]))
            parts[name][: len(blocks)] = blocks.numpy()
    if style.table:
        _fill_taps(parts["cells"], parts["cell weights"].view(np.float32), real)
    return buffer


def _pad_segments(ends: np.ndarray, lengths: np.ndarray, real: Segments, patches: int, longest: int) -> None:
    assert real.host_cu_seqlens is not None
    used = len(real.host_cu_seqlens)
    ends[:used] = real.host_cu_seqlens
    ends[used:] = np.minimum(ends[used - 1] + longest * np.arange(1, len(ends) - used + 1), patches)
    lengths[:] = ends[1:] - ends[:-1]


def _fill_taps(cells: np.ndarray, weights: np.ndarray, real: Layout) -> None:
    assert real.table
    for frames, h, w, start in real.runs:
        taps = geometry.cell_taps(h, w, real.merge, *real.table)
        first = start * taps.indices[0].size
        for target, values in ((cells, taps.indices), (weights, taps.weights)):
            target[first : first + frames * values.size].reshape(frames, -1)[:] = values.ravel()


def _sizes(bucket: Bucket, style: Style) -> dict[str, int]:
    ends = style.leading_zeros + bucket.frames + 1
    sizes = {"coordinates": 4 * bucket.patches, "full": ends, "full lengths": ends - 1}
    if style.window:
        sizes |= {"windowed": bucket.windows + 1, "windowed lengths": bucket.windows}
        sizes |= dict.fromkeys(("order", "inverse"), bucket.patches // style.merge**2)
    if style.table:
        sizes |= dict.fromkeys(("cells", "cell weights"), 2 * geometry.TAPS[style.table[1]] * bucket.patches)
    return sizes


def _places(bucket: Bucket, style: Style) -> dict[str, slice]:
    sizes = _sizes(bucket, style)
    starts = accumulate(map(aligned, sizes.values()), initial=0)
    return {name: slice(start, start + size) for (name, size), start in zip(sizes.items(), starts)}
