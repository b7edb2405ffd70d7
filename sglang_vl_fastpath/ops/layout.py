"""All that a vision tower needs to know about its patches, built on the host and sent in one transfer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from sglang_vl_fastpath.ops import geometry
from sglang_vl_fastpath.ops.cu_seqlens import frame_boundaries
from sglang_vl_fastpath.ops.geometry import Interpolation
from sglang_vl_fastpath.ops.upload import Pieces, send


class Run(NamedTuple):
    """Consecutive frames of one shape."""

    frames: int
    h: int
    w: int
    start: int  # index of its first patch


class Segments(NamedTuple):
    """The stretches of patches that attend to each other."""

    cu_seqlens: torch.Tensor
    seq_lens: torch.Tensor
    max_seqlen: int
    host_cu_seqlens: np.ndarray | None = None  # a padded layout has none


class Style(NamedTuple):
    """How a tower lays out every grid. These are the arguments of `vision_layout`."""

    merge: int
    window: int | None = None
    table: tuple[int, Interpolation] | None = None
    leading_zeros: int = 1
    attend_across_frames: bool = False


@dataclass(frozen=True)
class Layout:
    """Index tensors are int32, on the device, and belong to the caller."""

    runs: list[Run]
    merge: int
    patches: int
    longest_side: int
    coordinates: torch.Tensor  # (patches, 4): row, column, row, column; in window order if there are windows
    full: Segments
    windowed: Segments | None
    window_order: torch.Tensor | None  # of merge blocks
    window_inverse: torch.Tensor | None
    table: tuple[int, Interpolation] | None
    taps: dict[str, torch.Tensor]  # for `add_pos_embed`
    grid: Sequence[Sequence[int]] = ()  # a padded layout has none, and no runs


def vision_layout(
    grid_thw: Sequence[Sequence[int]],
    merge: int,
    device: torch.device | str = "cpu",
    *,
    window: int | None = None,
    table: tuple[int, Interpolation] | None = None,
    leading_zeros: int = 1,
    attend_across_frames: bool = False,
) -> Layout:
    """Lay out the (t, h, w) rows of `grid_thw`. Nothing is read back from `device`.

    `window` is the side of an attention window in merge blocks, and `table` the side and interpolation
    of a position table. `leading_zeros` and `attend_across_frames` shape the full attention's boundaries.
    """
    if not is_regular(grid_thw, merge) or (window is not None and window < 1) or (table and table[0] < 1):
        raise ValueError(f"grid_thw needs (t, h, w) rows of positive integers, h and w multiples of {merge}")
    segments = [(1, t * h, w) for t, h, w in grid_thw] if attend_across_frames else grid_thw
    full = np.concatenate((np.zeros(leading_zeros - 1, np.int32), frame_boundaries(segments)))
    runs = _runs(grid_thw)

    boundaries = {"full": full}
    pieces: dict[str, Pieces] = {}
    if window is None:
        pieces["coordinates"] = [
            (geometry.coordinates(h, w, merge), frames, None) for frames, h, w, _ in runs
        ]
    else:
        boundaries["windowed"] = _add_windows(pieces, runs, merge, window)
    lengths = {name: ends[1:] - ends[:-1] for name, ends in boundaries.items()}
    for name in boundaries:
        pieces[name] = [(boundaries[name], 1, None)]
        pieces[f"{name} lengths"] = [(lengths[name], 1, None)]
    # The CPU kernel reads the per-axis taps straight from the cache.
    taps = tap_pieces(runs, merge, *table) if table and torch.device(device).type != "cpu" else {}

    sent = send(pieces | taps, device)
    attention = {
        name: Segments(sent[name], sent[f"{name} lengths"], int(lengths[name].max()), ends)
        for name, ends in boundaries.items()
    }
    return Layout(
        runs=runs,
        merge=merge,
        patches=int(full[-1]),
        longest_side=max(max(run.h, run.w) for run in runs),
        coordinates=sent["coordinates"].view(-1, 4),
        full=attention["full"],
        windowed=attention.get("windowed"),
        window_order=sent.get("order"),
        window_inverse=sent.get("inverse"),
        table=table,
        taps={name: sent[name] for name in taps},
        grid=grid_thw,
    )


def is_regular(grid_thw: Sequence[Sequence[int]], merge: int) -> bool:
    return len(grid_thw) > 0 and all(
        isinstance(row, list | tuple)
        and len(row) == 3
        and type(row[0]) is type(row[1]) is type(row[2]) is int
        and min(row) > 0
        and row[1] % merge == row[2] % merge == 0
        for row in grid_thw
    )


def tap_pieces(runs: list[Run], merge: int, side: int, interpolation: Interpolation) -> dict[str, Pieces]:
    """Taps that resample a table's rows, then its columns, once for each distinct shape."""
    pieces: dict[str, Pieces] = {name: [] for name in ("rows", "row weights", "patches", "patch weights")}
    first_patch: dict[tuple[int, int], int] = {}
    rows = patches = 0
    for h, w in dict.fromkeys((run.h, run.w) for run in runs):
        by_row = geometry.axis_taps(h, side, interpolation)
        by_patch = geometry.patch_taps(h, w, merge, side, interpolation)
        pieces["rows"].append((by_row.indices, 1, None))
        pieces["row weights"].append((by_row.weights.view(np.int32), 1, None))
        pieces["patches"].append((by_patch.indices, 1, rows * side))
        pieces["patch weights"].append((by_patch.weights.view(np.int32), 1, None))
        first_patch[h, w] = patches
        rows, patches = rows + h, patches + h * w
    if len(runs) > 1 and sum(run.frames for run in runs) > len(first_patch):
        pieces["repeats"] = [(np.arange(h * w, dtype=np.int32), n, first_patch[h, w]) for n, h, w, _ in runs]
    return pieces


def _runs(grid_thw: Sequence[Sequence[int]]) -> list[Run]:
    runs, start = [], 0
    for (h, w), rows in groupby(grid_thw, key=lambda row: (row[1], row[2])):
        frames = sum(row[0] for row in rows)
        runs.append(Run(frames, h, w, start))
        start += frames * h * w
    return runs


def _add_windows(pieces: dict[str, Pieces], runs: list[Run], merge: int, window: int) -> np.ndarray:
    """Add the window order to `pieces`, and return the windows' boundaries."""
    pieces.update(coordinates=[], order=[], inverse=[])
    sizes = [np.zeros(1, np.int32)]
    for frames, h, w, start in runs:
        windows = geometry.windows(h, w, merge, window)
        first_blocks = np.arange(start, start + frames * h * w, h * w, dtype=np.int32)[:, None] // merge**2
        pieces["coordinates"].append((windows.coordinates, frames, None))
        pieces["order"].append((windows.order, frames, first_blocks))
        pieces["inverse"].append((windows.inverse, frames, first_blocks))
        sizes += [windows.sizes] * frames
    return np.concatenate(sizes).cumsum(dtype=np.int32)
