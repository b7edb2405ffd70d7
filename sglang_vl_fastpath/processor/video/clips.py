"""Opens a video file with SGLang's decoder, and finds out what its plan must know."""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_vl_fastpath.patcher.applied import is_counting
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import image_files, reading, upstream
from sglang_vl_fastpath.processor.cache.sources import Snapshot, Source
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.plan import Probe, as_shown, is_uneven
from sglang_vl_fastpath.processor.video import display, in_order, webp, where

_TOLERANCE = 0.05  # seconds: half a step of the finest stamp. Containers round a steady rate by less
_NEED_PACKETS = ("frame_order", "trimmed_videos", "frame_times")


@dataclass
class Clip:
    probe: Probe
    frames: Any = None  # if it came decoded, or Pillow decodes it
    reader: upstream.Reader | None = None
    source: in_order.Source = b""
    skipped: int = 0  # packets at its start that are no frames
    is_as_digested: bool = True
    snapshot: Snapshot | None = None  # which must last while `source` is read

    @property
    def is_read_in_order(self) -> bool:
        return "frame_order" in self.probe.fixes

    @property
    def is_on_the_card(self) -> bool:
        """Whether it is decoded there."""
        if self.reader is None or self.is_read_in_order or not is_torchcodec():
            return False
        return self.reader._tc_kwargs.get("device", "cpu") != "cpu"


def is_torchcodec() -> bool:
    return load(upstream.Decoding)._BACKEND == "torchcodec"


def has_packets() -> bool:
    """Whether SGLang's decoder lets us read a clip packet by packet."""
    return is_torchcodec() and hasattr(importlib.import_module("torchcodec.decoders"), "Demuxer")


def open_file(job: Job, one: Wanted, source: Source) -> Clip:
    """Runs in a loader's thread. It opens the very bytes that were digested, if it can."""
    if source.path is None:
        return _opened(job, one, source.content)
    try:
        if source.content is not None:
            return _opened(job, one, source.content)
        if snapshot := Snapshot.of(source):
            clip = _opened(job, one, snapshot.path)
            clip.snapshot = snapshot
            return clip
    except OSError as error:
        job.switches.step_aside("media_cache", f"a large video file cannot be copied ({error.strerror})")
    except ValueError:
        pass  # FFmpeg may need the file's name to tell its format
    clip = _opened(job, one, source.path)
    clip.is_as_digested = False
    return clip


def _opened(job: Job, one: Wanted, source: in_order.Source) -> Clip:
    if "animated_webp" in job.switches and _can_be_read(source) and webp.is_animated(source):
        return _animation(job, one, source)
    if (
        "tiff_pages" in job.switches
        and _can_be_read(source)
        and in_order.head_of(source).startswith(image_files.TIFF)
    ):
        _check_for_pages(job, one, source)
    if isinstance(source, bytes) and not is_torchcodec():  # for decord, SGLang would write a named file
        clip = _opened(job, one, (snapshot := Snapshot.of_bytes(source)).path)
        clip.snapshot = snapshot
        return clip
    device = "cuda" if job.placement.decodes_video_on_the_card else "cpu"
    try:
        reader = load(upstream.Decoding).VideoDecoderWrapper(source, device=device)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # as in SGLang, whose decoders raise all kinds
        has_no_picture = "No valid stream" in str(error) or "best video stream" in str(error)
        cause = (
            "it has no picture track"
            if has_no_picture
            else "it is damaged, or in no format that FFmpeg knows"
        )
        raise reading.failure(one, f"the video cannot be decoded: {cause}") from None
    clip = Clip(Probe(len(reader), reader.avg_fps, reader.frame_shape), None, reader, source)
    if has_packets():
        _correct(job, clip, reader._decoder.metadata)
    else:
        for name in _NEED_PACKETS:
            job.switches.step_aside(name, "it needs torchcodec with a Demuxer, as in 0.17")
    if is_torchcodec() and _can_be_read(source):
        clip.probe = _as_a_player_shows(job, clip.probe, source, reader._decoder)
    if is_counting():
        where.note(reader._decoder, clip.is_on_the_card)
    return clip


def _can_be_read(source: in_order.Source) -> bool:
    return isinstance(source, bytes) or (os.path.isfile(source) and os.access(source, os.R_OK))


def _check_for_pages(job: Job, one: Wanted, source: in_order.Source) -> None:
    """FFmpeg would take the first for the whole video."""
    if file := image_files.opened(_content_of(source)):
        with reading.decoding_an_image(one):
            image_files.only_page(job.switches, file)


def _content_of(source: in_order.Source) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _animation(job: Job, one: Wanted, source: in_order.Source) -> Clip:
    with reading.decoding_an_image(one):
        frames = webp.Animation(_content_of(source), job.raise_if_cancelled)
    if not frames.times or frames.is_too_large:
        raise reading.failure(
            one, f"an animated WebP of this size cannot have {len(frames.times)} frames. Send an MP4"
        )
    probe = Probe(len(frames.times), len(frames.times) / frames.seconds, frames.sides)
    if "frame_times" in job.switches and job.family.states_times:
        probe = _with_true_times(probe, frames.times)
    return Clip(probe._replace(fixes=probe.fixes | {"animated_webp"}), frames)


def _as_a_player_shows(job: Job, probe: Probe, source: in_order.Source, decoder: Any) -> Probe:
    """torchcodec turns the frames, and neither mirrors nor stretches them."""
    if job.switches.fixes.isdisjoint(("mirrored_videos", "pixel_shape")):
        return probe
    asked, metadata = display.of(source, decoder.stream_index), decoder.metadata
    is_sideways = round(getattr(metadata, "rotation", None) or 0) % 180 == 90
    if asked.is_mirrored and "mirrored_videos" in job.switches:
        # The turn follows from where the matrix takes a row, so it is the stored columns that run backwards.
        probe = probe._replace(flip=-1 if is_sideways else -2, fixes=probe.fixes | {"mirrored_videos"})
    shape = asked.pixel_shape or float(metadata.pixel_aspect_ratio or 1)
    if is_uneven(shape) and "pixel_shape" in job.switches:
        sides = as_shown(probe.sides, 1 / shape if is_sideways else shape)
        probe = probe._replace(sides=sides, stored=probe.sides, fixes=probe.fixes | {"pixel_shape"})
    return probe


def _correct(job: Job, clip: Clip, metadata: Any) -> None:
    probe, source, estimated = clip.probe, clip.source, []
    if "frame_order" in job.switches and is_misread_by_seeking(source):
        probe = probe._replace(fixes=frozenset({"frame_order"}))
        if estimated := in_order.estimated_times(source):
            probe = probe._replace(rate=round((len(estimated) - 1) / (estimated[-1] - estimated[0]), 6))
    start = metadata.begin_stream_seconds
    if (
        "trimmed_videos" in job.switches
        and start
        and start <= in_order.EARLIEST
        and in_order.is_matroska(source)
    ):
        # Cut without encoding, it starts with packets that have no time. torchcodec lists those first.
        times, end = in_order.known_times(source), metadata.end_stream_seconds
        if times and end > times[0]:
            clip.skipped, rate = probe.length - len(times), round(len(times) / (end - times[0]), 6)
            probe = probe._replace(length=len(times), rate=rate, fixes=frozenset({"trimmed_videos"}))
    if "frame_times" in job.switches and job.family.states_times and probe.rate:
        probe = _with_true_times(probe, estimated[:-1] or in_order.known_times(source))
    clip.probe = probe


def is_misread_by_seeking(source: in_order.Source) -> bool:
    """With B-frames in MPEG-TS, MPEG-PS or AVI, a seek finds another frame, or none."""
    return in_order.indexes_by_decoding_order(source) and (
        in_order.reorders(source) or in_order.lacks_times(source)
    )


def _with_true_times(probe: Probe, shown: list[float]) -> Probe:
    """Stock stamps a frame with its number over the average rate, which is wrong if the rate varies."""
    times = tuple(round(time - shown[0], 6) for time in shown)
    is_steady = all(abs(time - number / probe.rate) <= _TOLERANCE for number, time in enumerate(times))
    if is_steady or len(times) != probe.length:
        return probe
    return probe._replace(times=times, fixes=probe.fixes | {"frame_times"})
