"""Decodes a clip from its start and never seeks, for containers in which a seek finds the wrong frame."""

import contextlib
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import torch

Source = bytes | str  # a file's content or its path

_TS_PACKETS = (188, 192)  # bytes, without and with a time code. Each starts with a G
_PROGRAM_STREAM = b"\0\0\1\xba"
_HEAD = 1024
EARLIEST = -1e9  # seconds. FFmpeg marks a missing time with the least integer
_FIRST_FRAMES = 2  # by which a codec that reorders holds one back
_MOST_THREADS = 16


def indexes_by_decoding_order(source: Source) -> bool:
    """MPEG-TS, which may be cut at any byte, MPEG-PS and AVI."""
    head = head_of(source)
    is_ts = any(head[start::size][:4] == b"GGGG" for size in _TS_PACKETS for start in range(size))
    return is_ts or head.startswith(_PROGRAM_STREAM) or _is_avi(head)


def is_matroska(source: Source) -> bool:
    return head_of(source).startswith(b"\x1aE\xdf\xa3")


def reorders(source: Source) -> bool:
    """Whether frames come out later than their packets go in, as B-frames make them."""
    demuxer = _open(source)
    decoder = demuxer.streams[0].make_decoder("cpu")
    # A recording that starts between key frames gives nothing at first, with B-frames or without.
    frames = (frame for packet in demuxer for frame in _decoded(decoder, packet))
    return not list(islice(frames, _FIRST_FRAMES)) or bool(decoder.drain())


def times_of(source: Source) -> list[float]:
    """When each frame is shown, in seconds, or nothing if the file does not say. This decodes no packet."""
    return _if_rising(_scan(source))


def known_times(source: Source) -> list[float]:
    """The same, less the packets that have no time."""
    return _if_rising([time for time in _scan(source) if time > EARLIEST])


def _scan(source: Source) -> list[float]:
    return _open(source).streams[0].scan().pts_seconds.tolist()


def _if_rising(times: list[float]) -> list[float]:
    return times if all(a < b for a, b in pairwise([EARLIEST, *times])) else []


def estimated_times(source: Source) -> list[float]:
    """For a file whose packets lack times or repeat them: when each frame is shown, and when the last ends.

    Its average rate is nonsense, and its header may count fields. A frame without a time goes into the
    shortest gap that has room for it, so that a pause stays one.
    """
    scanned, first = _scan(source), next(_frames(source), None)
    if _if_rising(scanned) or not first or first.duration_seconds <= 0:
        return []
    known = sorted(time for time in scanned if time > EARLIEST) or [0.0]
    step = min([first.duration_seconds, *(b - a for a, b in pairwise(known) if b - a > 1e-3)])
    times, missing = list(known), len(scanned) - len(known)
    gaps = sorted((round((b - a) / step) - 1, a) for a, b in pairwise(known))
    for room, start in (*gaps, (missing, known[-1])):
        count = max(min(room, missing), 0)
        times += [start + step * (place + 1) for place in range(count)]
        missing -= count
    times.sort()
    for place in range(1, len(times)):
        if times[place] < times[place - 1] + step / 2:
            times[place] = times[place - 1] + step
    return [*times, times[-1] + step]


def lacks_times(source: Source) -> bool:
    """MPEG-PS has a time only for the first frame that starts in each of its packs."""
    return head_of(source).startswith(_PROGRAM_STREAM) and not times_of(source)


class InOrder:
    """Gives frames by their numbers, which must ascend. It converts only those that are asked for."""

    def __init__(self, source: Source, between_frames: Callable[[], None]) -> None:
        from torchcodec.decoders import ColorConverter

        times = [] if _is_avi(head_of(source)) else times_of(source)  # AVI's are those of decoding
        self._frames, self._converter = _numbered(source, times), ColorConverter("cpu")
        self._number, self._newest, self._between_frames = -1, None, between_frames

    def __call__(self, numbers: list[int]) -> torch.Tensor:
        return torch.stack([self._frame(number) for number in numbers])

    def _frame(self, number: int) -> torch.Tensor:
        """A frame that cannot be decoded is replaced by the next one, or at the end by the last."""
        while self._number < number and (found := next(self._frames, None)):
            self._between_frames()
            self._number, self._newest = found
        if self._newest is None:
            raise ValueError("The video cannot be decoded: it has no frame to start from.")
        return self._converter.convert(self._newest).data.permute(1, 2, 0)


def _numbered(source: Source, times: Sequence[float]) -> Iterator[tuple[int, Any]]:
    """The `times` keep the numbers right where frames are lost, as when a recording starts anywhere."""
    number = -1
    for frame in _frames(source):
        number = max(number + 1, bisect_left(times, frame.pts_seconds - 1e-6))
        yield number, frame


def _frames(source: Source) -> Iterator[Any]:
    demuxer, threads = _open(source), min(os.cpu_count() or 1, _MOST_THREADS)
    decoder = demuxer.streams[0].make_decoder("cpu", num_ffmpeg_threads=threads)
    for packet in demuxer:
        yield from _decoded(decoder, packet)
    yield from decoder.drain()


def _decoded(decoder: Any, packet: object) -> list[Any]:
    with contextlib.suppress(RuntimeError):  # a player, too, goes on after a damaged packet
        return decoder.decode(packet)
    return []


def _open(source: Source) -> Any:
    from torchcodec.decoders import Demuxer

    return Demuxer(source)


def head_of(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source[:_HEAD]
    with open(source, "rb") as file:
        return file.read(_HEAD)


def _is_avi(head: bytes) -> bool:
    return head[:4] + head[8:12] == b"RIFFAVI "
