"""Packs several index arrays into one buffer, so that they reach a device in one transfer."""

import numpy as np
import torch

_ALIGNMENT = 4  # int32 words: kernels load 16 bytes at a time

# Each piece is an int32 array, how often it repeats, and what to add to it (a column adds per repeat).
Pieces = list[tuple[np.ndarray, int, np.ndarray | int | None]]


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def send(arrays: dict[str, Pieces], device: torch.device | str) -> dict[str, torch.Tensor]:
    """Each entry's pieces joined into a flat tensor on `device` that starts on a 16-byte boundary."""
    sizes = [sum(array.size * repeats for array, repeats, _ in pieces) for pieces in arrays.values()]
    padded = list(map(aligned, sizes))
    # From pageable memory, a copy to a GPU may wait for the stream. Torch aligns and reuses pinned blocks.
    is_pinned = torch.device(device).type == "cuda"
    host = torch.empty(sum(padded), dtype=torch.int32, device="cpu", pin_memory=is_pinned)
    buffer = host.numpy()

    starts, start = [], 0
    for pieces, room in zip(arrays.values(), padded):
        starts.append(cursor := start)
        start += room
        for array, repeats, shift in pieces:
            target = buffer[cursor : cursor + repeats * array.size].reshape(repeats, -1)
            if shift is None:
                target[:] = array.reshape(-1)
            else:
                np.add(array.reshape(-1), shift, out=target)
            cursor += target.size

    sent = host.to(device, non_blocking=True)
    return {name: sent[start : start + size] for name, start, size in zip(arrays, starts, sizes)}
