"""Decodes a clip frame after frame, for the containers in which a seek finds the wrong frame."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import torch

from sglang_vl_fastpath.processor.video import container, packets
from sglang_vl_fastpath.processor.video.container import VideoFile

if TYPE_CHECKING:
    from torchcodec.decoders import RawFrame

_SEEK_MARGIN = 5  # seconds before a key frame, which is more than a seek misses by


class SequentialDecoder:
    """Returns frames by their indices, which must ascend. It converts the colours only of those."""

    def __init__(
        self, packet_index: packets.PacketIndex, first_index: int, between_frames: Callable[[], None]
    ) -> None:
        from torchcodec.decoders import ColorConverter

        self._frames = _frames_from(packet_index, first_index)
        self._converter = ColorConverter("cpu")
        self._between_frames = between_frames
        self._index = -1
        self._newest: RawFrame | None = None

    def __call__(self, indices: list[int]) -> list[torch.Tensor]:
        return [self._frame(index) for index in indices]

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


def _frames_from(packet_index: packets.PacketIndex, first_index: int) -> Iterator[tuple[int, "RawFrame"]]:
    """Returns the frames with their indices, from the file's start or from shortly before `first_index`.

    It seeks only where every frame has a time, which then shows where the seek has landed.
    """
    file = packet_index.file
    times = [] if container.is_avi(file) else packet_index.all_times()  # AVI's times are those of decoding
    if first_index < len(times) and times[first_index] > times[0] + _SEEK_MARGIN:
        key_time = packet_index.key_frame_time(times[first_index])
        frames = _indexed_frames(file, times, max(key_time - _SEEK_MARGIN, times[0]))
        first = next(frames, None)
        if first and first[1].pts_seconds <= key_time:
            return chain([first], frames)
    return _indexed_frames(file, times)


def _indexed_frames(
    file: VideoFile, times: Sequence[float], start: float | None = None
) -> Iterator[tuple[int, "RawFrame"]]:
    """Yields each frame with its index. `times` keeps the indices right where frames are lost."""
    index = -1
    for frame in packets.decode_in_order(file, start):
        index = max(index + 1, bisect_left(times, frame.pts_seconds - 1e-6))
        yield index, frame
