"""Resizes 8-bit frames to the very bits of torchvision's `resize`, which qwen-vl-utils and SGLang call."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate

from sglang_vl_fastpath.ops.kernel import Kernel
from sglang_vl_fastpath.ops.threads import split

SizeHW = tuple[int, int]

CPU_KERNEL = Kernel("resize_cpu")
_ROWS_A_BLOCK = 16
_REACH = {"bilinear": 1, "bicubic": 2}  # of a filter to each side, in pixels of the coarser image


class Filter(NamedTuple):
    """For each output pixel along one axis: its first input pixel, their number, and their weights."""

    firsts: np.ndarray
    counts: np.ndarray
    weights: np.ndarray

    @property
    def arguments(self) -> tuple[int, int, int, int]:
        return (
            self.firsts.ctypes.data,
            self.counts.ctypes.data,
            self.weights.ctypes.data,
            self.weights.shape[1],
        )


def build() -> None:
    CPU_KERNEL.build(_ROWS_A_BLOCK)


def covers(source_hw: SizeHW, size_hw: SizeHW, mode: str) -> bool:
    """Returns whether the kernel is built, and gives torch's bits for these sizes."""
    return CPU_KERNEL.is_built(_ROWS_A_BLOCK) and _passes_a_trial(source_hw, size_hw, mode)


@functools.lru_cache(64)
def _passes_a_trial(source_hw: SizeHW, size_hw: SizeHW, mode: str) -> bool:
    """Compares a frame of noise before it is rounded to bytes. Another build of torch may round otherwise."""
    frame = np.random.default_rng(0).integers(0, 256, (*source_hw, 3), np.uint8)
    planes = torch.from_numpy(frame).permute(2, 0, 1)[None].contiguous().float()
    expected = interpolate(planes, size_hw, mode=mode, antialias=True)[0]
    return np.array_equal(_resized(frame, size_hw, mode), expected)


def resize_frames(frames: Sequence[torch.Tensor], size_hw: SizeHW, mode: str) -> torch.Tensor:
    """Returns uint8 (count, 3, *size_hw) for uint8 frames of (height, width, 3).

    `mode` is `bilinear` or `bicubic`, each with antialiasing. Ask `covers` first.
    """
    if not all(frame.dtype == torch.uint8 and frame.shape[2:] == (3,) and frame.numel() for frame in frames):
        raise ValueError("each frame must be a uint8 tensor of shape (height, width, 3)")
    out = np.empty((len(frames), 3, *size_hw), np.uint8)

    def work(start: int, stop: int) -> None:
        for frame, target in zip(frames[start:stop], out[start:stop]):
            values = _resized(np.ascontiguousarray(frame.numpy()), size_hw, mode)
            np.rint(values.clip(0, 255, out=values), out=target, casting="unsafe")

    split(work, len(frames), sum(frame.nbytes for frame in frames))
    return torch.from_numpy(out)


def _resized(frame: np.ndarray, size_hw: SizeHW, mode: str) -> np.ndarray:
    height, width, _ = frame.shape
    new_height, new_width = size_hw
    across = _filter(width, new_width, mode)
    down = _filter(height, new_height, mode)
    out = np.empty((3, new_height, new_width), np.float32)
    columns = np.zeros((width, 3 * _ROWS_A_BLOCK), np.float32)
    sums = np.empty(3 * _ROWS_A_BLOCK, np.float32)
    narrow = np.empty((3, height, new_width), np.float32)
    addresses = tuple(array.ctypes.data for array in (frame, out, columns, sums, narrow))
    CPU_KERNEL.build(_ROWS_A_BLOCK)(addresses, (height, width, *size_hw), across.arguments, down.arguments)
    return out


@functools.lru_cache(64)
def _filter(length: int, new_length: int, mode: str) -> Filter:
    """Returns torch's own weights, which it shows in its response to combs of impulses."""
    scale = np.float32(length) / np.float32(new_length)
    reach = _REACH[mode] * max(scale, np.float32(1))
    centres = (float(scale) * (np.arange(new_length) + 0.5)).astype(np.float32)
    firsts = ((centres - reach).astype(float) + 0.5).astype(np.int64).clip(0, length - 1)
    stops = ((centres + reach).astype(float) + 0.5).astype(np.int64).clip(0, length)
    counts = stops - firsts

    period = max(counts.max(), 1)  # so no output sees two teeth of a comb
    combs = (np.arange(length) % period == np.arange(period)[:, None]).astype(np.float32)
    responses = interpolate(
        torch.from_numpy(combs)[None, None], (period, new_length), mode=mode, antialias=True
    )
    taps = (firsts[:, None] + np.arange(period)) % period
    weights = responses[0, 0].numpy()[taps, np.arange(new_length)[:, None]]
    return Filter(firsts, counts, np.ascontiguousarray(weights))
