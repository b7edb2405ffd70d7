"""Decodes a clip a few frames at a time, so that only the transformed frames are ever held whole."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

_ROUND_BYTES = 24 << 20  # decoded and not yet transformed

Decode = Callable[[list[int]], torch.Tensor]  # frame numbers -> (count, height, width, 3)


class Decoder:
    """Only ever moves forward: in MPEG-TS, a seek back can give another frame, or fail."""

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._last: dict[int, torch.Tensor] = {}

    def frames(self, numbers: list[int]) -> list[torch.Tensor]:
        """`numbers` ascend from call to call, and may repeat."""
        new = [number for number in dict.fromkeys(numbers) if number not in self._last]
        found = self._last | dict(zip(new, self._decode(new) if new else ()))
        self._last = {numbers[-1]: found[numbers[-1]]}
        return [found[number] for number in numbers]


class Stream:
    """The frames `indices` of a clip. Each decoder keeps one consecutive share, the same as in SGLang."""

    def __init__(
        self, open_decoder: Callable[[], Decode], indices: Sequence[int], decoders: int, frame_bytes: int
    ) -> None:
        self._open, self._indices, self.frame_bytes = open_decoder, list(indices), frame_bytes
        shares = np.array_split(np.arange(len(indices)), min(decoders, len(indices)))
        self._shares = [sorted(share.tolist(), key=self._indices.__getitem__) for share in shares]

    def __iter__(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield (position in `indices`, frame) for every index, once.

        The decoders pause while the caller works on their frames, which leaves it the cores.
        """
        shares = self._shares
        step = max(1, _ROUND_BYTES // (self.frame_bytes * len(shares)))
        with ThreadPoolExecutor(len(shares), thread_name_prefix="fastpath-decoder") as pool:
            decoders = list(pool.map(lambda _: Decoder(self._open()), shares))
            for start in range(0, len(shares[0]), step):
                parts = [part for share in shares if (part := share[start : start + step])]
                chunks = list(pool.map(self._read, decoders, parts))
                for part in parts:
                    yield from zip(part, chunks.pop(0))

    def _read(self, decoder: Decoder, positions: list[int]) -> list[torch.Tensor]:
        return decoder.frames([self._indices[position] for position in positions])


def copy_frame(target: np.ndarray, frame: np.ndarray) -> None:
    """In NumPy, since torch's copy wakes every OpenMP thread, and each then spins for a while."""
    if target.strides == frame.strides:
        np.copyto(target, frame)
        return
    channels = int(np.argmin(frame.shape))  # one at a time, or NumPy's inner loop is three bytes long
    for plane, source in zip(np.moveaxis(target, channels, 0), np.moveaxis(frame, channels, 0)):
        np.copyto(plane, source)
