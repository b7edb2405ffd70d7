"""Decodes a clip a few frames at a time, so that only the resized frames are ever all in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

_ROUND_BYTES = 24 << 20  # of frames that are decoded and not yet resized

# Takes frame indices, and returns each frame as (height, width, 3)
DecodeFrames = Callable[[list[int]], list[torch.Tensor]]


class _ForwardDecoder:
    """Asks its decoder for no frame twice. In MPEG-TS, a seek back can give another frame, or fail."""

    def __init__(self, decode: DecodeFrames) -> None:
        self._decode = decode
        self._last: dict[int, torch.Tensor] = {}

    def frames(self, indices: list[int]) -> list[torch.Tensor]:
        """Returns the frames. The indices ascend from call to call, and may repeat."""
        found = dict(self._last)
        new = [index for index in dict.fromkeys(indices) if index not in found]
        if new:
            found.update(zip(new, self._decode(new)))
        self._last = {indices[-1]: found[indices[-1]]}
        return [found[index] for index in indices]


class Stream:
    """The frames at `indices` of a clip. Each share is the positions in `indices` that one decoder gets."""

    def __init__(
        self,
        open_decoder: Callable[[], DecodeFrames],
        indices: Sequence[int],
        shares: Sequence[Sequence[int]],
        size_hw: tuple[int, int],
    ) -> None:
        self._open_decoder = open_decoder
        self._indices = list(indices)
        self.frame_bytes = 3 * math.prod(size_hw)
        self._shares = [sorted(share, key=self._indices.__getitem__) for share in shares]

    def __iter__(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields each position in `indices` once, with its frame.

        The decoders pause while the caller works on their frames, which leaves it the cores.
        """
        shares = self._shares
        step = max(1, _ROUND_BYTES // (self.frame_bytes * len(shares)))
        with ThreadPoolExecutor(len(shares), thread_name_prefix="fastpath-decoder") as pool:
            decoders = list(pool.map(lambda _: _ForwardDecoder(self._open_decoder()), shares))
            for start in range(0, max(map(len, shares)), step):
                rounds = [share[start : start + step] for share in shares]
                decoded = list(pool.map(self._read, decoders, rounds))
                for positions in rounds:
                    yield from zip(positions, decoded.pop(0))

    def _read(self, decoder: _ForwardDecoder, positions: list[int]) -> list[torch.Tensor]:
        return decoder.frames([self._indices[position] for position in positions]) if positions else []


def copy_frame(target: np.ndarray, frame: np.ndarray) -> None:
    """Copies in NumPy, since torch's copy wakes every OpenMP thread, and each then spins for a while."""
    if target.strides == frame.strides:
        np.copyto(target, frame)
        return
    # One channel at a time, or NumPy's inner loop would be three bytes long.
    channel_axis = int(np.argmin(frame.shape))
    for plane, source in zip(np.moveaxis(target, channel_axis, 0), np.moveaxis(frame, channel_axis, 0)):
        np.copyto(plane, source)
