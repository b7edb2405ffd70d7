"""Each op in plain torch: what the tests compare against, and the benchmark does without SGLang."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.nn.functional as F

from sglang_vl_fastpath.testing.prompts import Prompt

Grid = Sequence[Sequence[int]]


def cu_seqlens(grid: torch.Tensor) -> torch.Tensor:
    return F.pad(
        torch.repeat_interleave(grid[:, 1] * grid[:, 2], grid[:, 0]).cumsum(0, dtype=torch.int32), (1, 0)
    )


def positions(prompt: Prompt) -> tuple[torch.Tensor, torch.Tensor]:
    """M-RoPE positions and delta, from the parts that the prompt was made of."""
    parts, origin = [], 0
    for part in prompt.parts:
        if isinstance(part, int):
            local = torch.arange(part).expand(3, -1)
        else:
            times, rows, columns = part
            local = torch.cartesian_prod(torch.tensor(times), torch.arange(rows), torch.arange(columns)).T
        parts.append(local + origin)
        origin += int(local.max()) + 1
    return torch.cat(parts, dim=1)[:, None], torch.tensor([[origin - len(prompt.ids)]])


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def add_layer_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float = 1e-6,
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return F.layer_norm(total, weight.shape, weight, bias, eps), total


def _in_blocks(plane: torch.Tensor, size: int) -> list[torch.Tensor]:
    return [block for band in plane.split(size) for block in band.split(size, dim=1)]


def _merge_order(plane: torch.Tensor, merge: int) -> torch.Tensor:
    """(h, w, channels) to (h * w, channels), merge block by merge block."""
    return plane.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def coordinates(grid: Grid, merge: int) -> torch.Tensor:
    planes = [(t, torch.cartesian_prod(torch.arange(h), torch.arange(w)).view(h, w, 2)) for t, h, w in grid]
    return torch.cat([_merge_order(plane, merge).repeat(t, 1) for t, plane in planes])


def windows(grid: Grid, merge: int, window: int) -> tuple[torch.Tensor, list[int]]:
    """The order of the merge blocks, and the windows' boundaries in patches."""
    found, boundaries, first = [], [0], 0
    for t, h, w in grid:
        for frame in torch.arange(first, first + t * h * w // merge**2).view(t, h // merge, w // merge):
            for blocks in _in_blocks(frame, window):
                found.append(blocks.flatten())
                boundaries.append(boundaries[-1] + blocks.numel() * merge**2)
            first += frame.numel()
    return torch.cat(found), boundaries


def add_pos_embed(x: torch.Tensor, table: torch.Tensor, grid: Grid, merge: int, mode: str) -> torch.Tensor:
    side = round(len(table) ** 0.5)
    image = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
    rows = []
    for (t, h, w), same in groupby(map(tuple, grid)):
        plane = F.interpolate(image, (h, w), mode=mode, align_corners=mode == "bilinear")[0].permute(1, 2, 0)
        rows += [_merge_order(plane, merge).to(x.dtype)] * (t * len(list(same)))
    return x + torch.cat(rows)


def normalize(frames: torch.Tensor) -> torch.Tensor:
    mean, std = torch.tensor([[122.8, 116.7, 104.1], [68.5, 66.6, 70.3]])[..., None, None]
    return (frames.float() - mean) / std


def normalization_table(dtype: torch.dtype) -> torch.Tensor:
    return normalize(torch.arange(256).expand(3, 1, -1)).view(3, 256).to(dtype)


def patchify(frames: torch.Tensor, patch: int, merge: int, temporal: int, dtype: torch.dtype) -> torch.Tensor:
    pixels = normalize(frames)
    pixels = torch.cat([pixels, *[pixels[-1:]] * (-len(pixels) % temporal)])
    tiles = pixels.unfold(2, patch, patch).unfold(3, patch, patch)  # time, channel, h, w, patch, patch
    steps = [step.permute(2, 3, 1, 0, 4, 5).flatten(2) for step in tiles.split(temporal)]
    return torch.cat([_merge_order(step, merge) for step in steps]).to(dtype)
