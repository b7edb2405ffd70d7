"""Decodes only the frames that are sampled, and those that other frames refer to. The pixels are the same."""

import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from sglang_vl_fastpath.processor.video import packets, references
from sglang_vl_fastpath.processor.video.references import Doubt, Track
from sglang_vl_fastpath.processor.video.stream import DecodeFrames

if TYPE_CHECKING:
    from torchcodec.decoders import Packet, RawFrame, VideoPacketDecoder

_PACKETS_A_DECODE = 8  # reading more than so many packets for each decoded frame would cost the gain
_MOST_DELAYED = 16  # frames that a decoder holds back to reorder them
_TIME_TOLERANCE = 1e-6  # seconds


class Run(NamedTuple):
    """The sampled frames that are decoded from one key frame."""

    pts_of: dict[int, int]  # by the frame's index
    packets: list[int]  # the numbers of the packets that they take, in the order of decoding


class SkippingPlan:
    """Which packets a clip's sampled frames need. It reads the file once for all decoders. Raises `Doubt`."""

    def __init__(self, index: packets.PacketIndex, stream_index: int, frame_indices: Sequence[int]) -> None:
        _check_worth_reading(index, frame_indices)
        track = references.read_track(index.file, stream_index)
        _check_both_read_alike(index, track)
        self.time_base = track.time_base
        self.runs = _runs(track, frame_indices)
        if all(len(run.packets) > run.packets[-1] - run.packets[0] for run in self.runs):
            raise Doubt("every frame of the video is needed")
        self._demuxer = packets.open_demuxer(index.file)
        self._unread = enumerate(self._demuxer)
        self._read: dict[int, Packet] = {}
        self._uses = Counter(number for run in self.runs for number in run.packets)
        self._lock = threading.Lock()

    def make_decoder(self, device: str) -> "VideoPacketDecoder":
        with self._lock:
            return self._demuxer.streams[0].make_decoder(device)

    def take_packet(self, number: int) -> "Packet":
        """Returns a packet. Those that are read on the way to it wait for their own decoders."""
        with self._lock:
            while number not in self._read:
                found, packet = next(self._unread)
                if found in self._uses:
                    self._read[found] = packet
            self._uses[number] -= 1
            return self._read[number] if self._uses[number] else self._read.pop(number)


class SkippingDecoder:
    """Returns frames by their indices, which must ascend. It gets all frames of a run, or none."""

    def __init__(
        self,
        plan: SkippingPlan,
        size_hw: tuple[int, int],
        device: str,
        open_plain_decoder: Callable[[], DecodeFrames],
        between_frames: Callable[[], None],
    ) -> None:
        from torchcodec.decoders import ColorConverter

        self._plan = plan
        self._size_hw = size_hw
        self._decoder = plan.make_decoder(device)
        self._converter = ColorConverter(device)
        self._plain_decoder = cache(open_plain_decoder)
        self._between_frames = between_frames
        self._run_of = {index: run for run in plan.runs for index in run.pts_of}
        self._run: Run | None = None
        self._frames: Iterator[tuple[int, RawFrame]] = iter(())
        self._decoded: dict[int, RawFrame] = {}  # sampled frames that have not been asked for yet, by pts

    def __call__(self, indices: list[int]) -> list[torch.Tensor]:
        return [self._frame(index) for index in indices]

    def _frame(self, index: int) -> torch.Tensor:
        """Returns (height, width, 3)."""
        run = self._run_of[index]
        if run is not self._run:
            self._run = run
            self._frames = _sampled_frames(self._plan, self._decoder, run, self._between_frames)
        pts = run.pts_of[index]
        while pts not in self._decoded and (found := next(self._frames, None)):
            self._decoded[found[0]] = found[1]
        if pts in self._decoded:
            frame = self._converter.convert(self._decoded.pop(pts)).data.permute(1, 2, 0)
            if frame.shape[:2] == self._size_hw:
                return frame
        # The plain decoder replaces a frame that a damaged stream loses, and scales one of another size.
        return self._plain_decoder()([index])[0]


def _sampled_frames(
    plan: SkippingPlan, decoder: "VideoPacketDecoder", run: Run, between_frames: Callable[[], None]
) -> Iterator[tuple[int, "RawFrame"]]:
    """Yields the run's sampled frames with their pts."""
    sampled = set(run.pts_of.values())
    decoder.reset()
    for number in [*run.packets, None]:
        between_frames()
        for frame in decoder.drain() if number is None else decoder.decode(plan.take_packet(number)):
            pts = round(frame.pts_seconds / plan.time_base)
            if pts in sampled:
                yield pts, frame


def _check_worth_reading(index: packets.PacketIndex, frame_indices: Sequence[int]) -> None:
    sampled = sorted(set(frame_indices))
    decoded = sum(group[-1] - key + 1 for key, group in index.by_key_frame(sampled).items())
    if decoded == len(sampled):
        raise Doubt("every frame of the video is needed")
    if decoded * _PACKETS_A_DECODE < len(index.scanned):
        raise Doubt("only a small part of the video is decoded")


def _check_both_read_alike(index: packets.PacketIndex, track: Track) -> None:
    """Checks that PyAV's packets are torchcodec's. The two may have different versions of FFmpeg."""
    shown = sorted(info.pts for info in track.packets)
    seconds = float(track.time_base)
    are_alike = len(shown) == len(index.scanned) and all(
        abs(pts * seconds - time) < _TIME_TOLERANCE for pts, time in zip(shown, index.scanned)
    )
    if not are_alike or len(set(shown)) < len(shown):
        raise Doubt("the times of the video's frames are unclear")


def _runs(track: Track, frame_indices: Sequence[int]) -> list[Run]:
    infos = track.packets
    shown = sorted(range(len(infos)), key=lambda number: infos[number].pts)
    # FFmpeg loses the last frames if it starts at a recovery point shortly before them.
    too_late = {number for number in range(len(infos))[-_MOST_DELAYED:] if infos[number].is_recovery_point}
    keys = [number for number in shown if infos[number].is_key and number not in too_late]

    sampled_from: dict[int, list[int]] = defaultdict(list)  # frame indices, by their key frame's packet
    for index in sorted(set(frame_indices)):
        place = bisect_right(keys, infos[shown[index]].pts, key=lambda number: infos[number].pts)
        if place == 0 or keys[place - 1] > shown[index]:
            raise Doubt("a frame of the video has no key frame before it")
        sampled_from[keys[place - 1]].append(index)

    runs = []
    for key, indices in sampled_from.items():
        sampled = {shown[index] for index in indices}
        numbers = range(key, max(sampled) + 1)
        needed = [number for number in numbers if infos[number].is_needed or number in sampled]
        runs.append(Run({index: infos[shown[index]].pts for index in indices}, needed))
    return runs
