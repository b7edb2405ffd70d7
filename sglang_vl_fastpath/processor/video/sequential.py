"""Decodes a clip from its start and never seeks, for the containers in which a seek finds the wrong frame."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from sglang_vl_fastpath.processor.video import container, packets
from sglang_vl_fastpath.processor.video.container import VideoFile

if TYPE_CHECKING:
    from torchcodec.decoders import RawFrame


class SequentialDecoder:
    """Returns frames by their indices, which must ascend. It converts the colours only of those."""

    def __init__(self, file: VideoFile, between_frames: Callable[[], None]) -> None:
        from torchcodec.decoders import ColorConverter

        times = [] if container.is_avi(file) else packets.all_times(file)  # AVI's times are those of decoding
        self._frames = _indexed_frames(file, times)
        self._converter = ColorConverter("cpu")
        self._between_frames = between_frames
        self._index = -1
        self._newest: RawFrame | None = None

    def __call__(self, indices: list[int]) -> torch.Tensor:
        return torch.stack([self._frame(index) for index in indices])

    def _frame(self, index: int) -> torch.Tensor:
        """Returns (height, width, 3).

        A frame that cannot be decoded is replaced by the next one, or the last.
        """
        while self._index < index and (found := next(self._frames, None)):
            self._between_frames()
            self._index, self._newest = found
        if self._newest is None:
            raise ValueError("The video cannot be decoded: it has no frame to start from.")
        return self._converter.convert(self._newest).data.permute(1, 2, 0)


def _indexed_frames(file: VideoFile, times: Sequence[float]) -> Iterator[tuple[int, "RawFrame"]]:
    """Yields each frame with its index. `times` keeps the indices right where frames are lost."""
    index = -1
    for frame in packets.decode_in_order(file):
        index = max(index + 1, bisect_left(times, frame.pts_seconds - 1e-6))
        yield index, frame
