"""Decodes a clip a few frames at a time, so that only the transformed frames are ever held whole."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

_ROUND_BYTES = 24 << 20  # decoded and not yet transformed

Decode = Callable[[list[int]], torch.Tensor]  # frame numbers -> (count, height, width, 3)


def stream_frames(
    open_decoder: Callable[[int], Decode], indices: Sequence[int], decoders: int, frame_bytes: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield (position in `indices`, frame of shape (1, height, width, 3)) for every index.

    Each decoder keeps one consecutive share of the clip, so none seeks back. They pause while the
    caller works on their frames, which leaves the cores to torch's own threads.
    """
    shares = np.array_split(np.arange(len(indices)), min(decoders, len(indices)))
    step = max(1, _ROUND_BYTES // (frame_bytes * len(shares)))
    with ThreadPoolExecutor(len(shares), thread_name_prefix="fastpath-decoder") as pool:
        opened = list(pool.map(open_decoder, range(len(shares))))
        for start in range(0, len(shares[0]), step):
            parts = [part for share in shares if (part := share[start : start + step].tolist())]
            chunks = list(pool.map(lambda decode, part: decode([indices[i] for i in part]), opened, parts))
            for part in parts:
                yield from zip(part, chunks.pop(0).split(1))
