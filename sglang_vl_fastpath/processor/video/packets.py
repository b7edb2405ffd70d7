"""Reads the times and the order of a video's frames, packet by packet, with torchcodec's `Demuxer`."""

import contextlib
import functools
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from sglang_vl_fastpath.processor.video import container
from sglang_vl_fastpath.processor.video.container import VideoFile

if TYPE_CHECKING:
    from torchcodec.decoders import Demuxer, FrameIndex, RawFrame, VideoPacketDecoder

NO_TIME = -1e9  # seconds. FFmpeg marks a missing time with the least integer, which lies below this
_MOST_THREADS = 16


class PacketIndex:
    """The times of a file's packets, in seconds.

    A scan reads the whole file, so it runs once, and on demand.
    """

    def __init__(self, file: VideoFile) -> None:
        self.file = file

    @functools.cached_property
    def _scan(self) -> "FrameIndex":
        return open_demuxer(self.file).streams[0].scan()

    @functools.cached_property
    def scanned(self) -> list[float]:
        return self._scan.pts_seconds.tolist()

    def all_times(self) -> list[float]:
        """Returns when each frame is shown, or nothing unless every packet says."""
        return _if_rising(self.scanned)

    def known_times(self) -> list[float]:
        """Returns the times of those packets that have one."""
        return _if_rising([time for time in self.scanned if time > NO_TIME])

    def by_key_frame(self, indices: Iterable[int]) -> dict[int, list[int]]:
        """Returns the frames, grouped by the index of the key frame from which each is decoded."""
        keys = [0, *self._scan.key_frame_indices.tolist()]
        groups: dict[int, list[int]] = {}
        for index in indices:
            groups.setdefault(keys[bisect_right(keys, index) - 1], []).append(index)
        return groups

    def key_frame_time(self, seconds: float) -> float:
        """Returns the time of the key frame from which the frame at `seconds` is decoded."""
        return self._scan.key_frame_seconds_for(seconds)


def is_misread_by_seeking(index: PacketIndex) -> bool:
    """Returns whether a seek may find another frame, or none, as with B-frames in MPEG-TS, MPEG-PS or AVI."""
    file = index.file
    if not container.indexes_by_decoding_order(file):
        return False
    # MPEG-PS has a time only for the first frame that starts in each of its packs.
    return _reorders_frames(file) or (container.is_program_stream(file) and not index.all_times())


def _reorders_frames(file: VideoFile) -> bool:
    """Returns whether frames come out later than their packets go in, as B-frames make them."""
    demuxer = open_demuxer(file)
    decoder = demuxer.streams[0].make_decoder("cpu")
    # A recording that starts between key frames gives nothing at first, with B-frames or without.
    frames = (frame for packet in demuxer for frame in _decode_packet(decoder, packet))
    first_frames = list(islice(frames, 2))  # by the second frame, a codec that reorders holds one back
    return not first_frames or bool(decoder.drain())


def estimated_times(packet_index: PacketIndex) -> list[float]:
    """Returns when each frame is shown and when the last one ends, if packets lack times or repeat them.

    Such a file's average rate is nonsense, and its header may count fields. A frame without a time goes into
    the shortest gap that has room for it, so that a pause stays a pause. A file with sound times gives
    nothing.
    """
    scanned = packet_index.scanned
    first_frame = None if _if_rising(scanned) else next(decode_in_order(packet_index.file), None)
    if first_frame is None or first_frame.duration_seconds <= 0:
        return []
    known = sorted(time for time in scanned if time > NO_TIME) or [0.0]
    step = min([first_frame.duration_seconds, *(b - a for a, b in pairwise(known) if b - a > 1e-3)])

    times = list(known)
    missing = len(scanned) - len(known)
    gaps = sorted((round((stop - start) / step) - 1, start) for start, stop in pairwise(known))
    for room, start in (*gaps, (missing, known[-1])):
        count = max(min(room, missing), 0)
        times += [start + step * (index + 1) for index in range(count)]
        missing -= count
    times.sort()
    for index in range(1, len(times)):
        if times[index] < times[index - 1] + step / 2:  # the demuxer has guessed the same time twice
            times[index] = times[index - 1] + step
    return [*times, times[-1] + step]


def decode_in_order(file: VideoFile, start: float | None = None) -> Iterator["RawFrame"]:
    """Yields every frame from about `start` seconds on, before its colours are converted."""
    demuxer = open_demuxer(file)
    if start is not None:
        demuxer.seek(start)
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    decoder = demuxer.streams[0].make_decoder("cpu", num_ffmpeg_threads=threads)
    for packet in demuxer:
        yield from _decode_packet(decoder, packet)
    yield from decoder.drain()


def _if_rising(times: list[float]) -> list[float]:
    return times if all(earlier < later for earlier, later in pairwise([NO_TIME, *times])) else []


def _decode_packet(decoder: "VideoPacketDecoder", packet: object) -> list["RawFrame"]:
    with contextlib.suppress(RuntimeError):  # a player, too, goes on after a damaged packet
        return decoder.decode(packet)
    return []


def open_demuxer(file: VideoFile) -> "Demuxer":
    from torchcodec.decoders import Demuxer

    return Demuxer(file)
