"""Opens a video file with SGLang's decoder, and finds out what its plan must know."""

import importlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch

from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.image import metadata
from sglang_vl_fastpath.processor.inputs.digests import Snapshot
from sglang_vl_fastpath.processor.models.sizing import is_stretched, shown_hw
from sglang_vl_fastpath.processor.plan import VideoProbe
from sglang_vl_fastpath.processor.types import FrameList, LoadedMedia, MediaRequest
from sglang_vl_fastpath.processor.validation.errors import load_error, naming_image_errors
from sglang_vl_fastpath.processor.video import container, decode_device, packets, webp
from sglang_vl_fastpath.processor.video.container import VideoFile
from sglang_vl_fastpath.processor.workers.stopwatch import Stopwatch

if TYPE_CHECKING:
    from torchcodec.decoders import VideoDecoder

_TIME_TOLERANCE = 0.05  # seconds, or half of the finest step that a prompt states. Containers round by less
_FIXES_THAT_READ_PACKETS = ("frame_order", "trimmed_videos", "frame_times")


class Frames(Protocol):
    """Frames that Pillow decodes, each as 8-bit (height, width, 3)."""

    def __getitem__(self, index: int) -> torch.Tensor: ...


@dataclass(frozen=True)
class VideoHandle:
    """A video that is open, and not yet decoded. It has one of `decoder`, `frames` and `ready_frames`."""

    probe: VideoProbe
    decoder: upstream.VideoDecoder | None = None
    frames: Frames | None = None
    ready_frames: FrameList | None = None  # these go to transformers as the client sent them
    file: VideoFile = b""  # what `decoder` reads
    packet_index: packets.PacketIndex | None = None  # of that file, where torchcodec can read packets
    skipped_packets: int = 0  # at the file's start, which are no frames
    matches_digest: bool = True
    snapshot: Snapshot | None = None  # must live as long as `file` is read

    @property
    def is_sequential(self) -> bool:
        """Whether it must be decoded from its start, without seeking."""
        return "frame_order" in self.probe.fixes

    @property
    def is_on_gpu(self) -> bool:
        """Whether a GPU decodes it."""
        if self.decoder is None or self.is_sequential or not has_torchcodec():
            return False
        return self.decoder._tc_kwargs.get("device", "cpu") != "cpu"


def has_torchcodec() -> bool:
    """Returns whether SGLang decodes with torchcodec, and not with decord."""
    return upstream.load(upstream.Decoding)._BACKEND == "torchcodec"


def can_read_packets() -> bool:
    return has_torchcodec() and hasattr(importlib.import_module("torchcodec.decoders"), "Demuxer")


def open_file(ctx: RequestContext, media: LoadedMedia) -> tuple[VideoHandle, float]:
    """Returns the open video, and the seconds that opening it cost. Runs in a loader's thread."""
    with Stopwatch("video") as watch:
        handle = _open_digested_bytes(ctx, media)
    return handle, watch.seconds


def _open_digested_bytes(ctx: RequestContext, media: LoadedMedia) -> VideoHandle:
    """Opens the very bytes that were digested if it can, and otherwise the file as it is now."""
    request = media.request
    if media.path is None:
        assert isinstance(media.content, bytes)
        return _open(ctx, request, media.content)
    try:
        if isinstance(media.content, bytes):
            return _open(ctx, request, media.content)
        snapshot = Snapshot.of_file(media.path, media.digest, media.file_size) if media.digest else None
        if snapshot:
            return replace(_open(ctx, request, snapshot.path), snapshot=snapshot)
    except OSError as error:
        ctx.switches.count_fallback("media_cache", f"a large video file cannot be copied ({error.strerror})")
    except ValueError:
        pass  # FFmpeg may need the file's name to tell its format
    return replace(_open(ctx, request, media.path), matches_digest=False)


def _open(ctx: RequestContext, request: MediaRequest, file: VideoFile) -> VideoHandle:
    is_readable = isinstance(file, bytes) or (os.path.isfile(file) and os.access(file, os.R_OK))
    if is_readable and "animated_webp" in ctx.switches and container.is_animated_webp(file):
        return _open_webp(ctx, request, file)
    if is_readable and "tiff_pages" in ctx.switches and metadata.is_tiff(container.head_of(file)):
        _refuse_several_pages(ctx, request, file)
    if isinstance(file, bytes) and not has_torchcodec():  # for decord, SGLang would write a named file
        snapshot = Snapshot.of_bytes(file)
        return replace(_open(ctx, request, snapshot.path), snapshot=snapshot)

    decoder = _open_decoder(ctx, request, file)
    handle = VideoHandle(VideoProbe(len(decoder), decoder.avg_fps, decoder.frame_shape), decoder, file=file)
    if can_read_packets():
        handle = _with_true_timing(ctx, handle, decoder._decoder)
    else:
        for name in _FIXES_THAT_READ_PACKETS:
            ctx.switches.count_fallback(name, "it needs torchcodec with a Demuxer, as in 0.17")
    if is_readable and has_torchcodec():
        handle = replace(handle, probe=_as_a_player_shows(ctx, handle.probe, file, decoder._decoder))
    if not ctx.state.is_trial:
        decode_device.log_once(decoder._decoder, handle.is_on_gpu)
    return handle


def _open_decoder(ctx: RequestContext, request: MediaRequest, file: VideoFile) -> upstream.VideoDecoder:
    device = "cuda" if ctx.placement.gpu_video_decode else "cpu"
    try:
        return upstream.load(upstream.Decoding).VideoDecoderWrapper(file, device=device)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the decoders raise all kinds, and SGLang too takes them for the client's
        cause = "it is damaged, or in no format that FFmpeg knows"
        if "No valid stream" in str(error) or "best video stream" in str(error):
            cause = "it has no picture track"
        raise load_error(request, f"the video cannot be decoded: {cause}") from None


def _refuse_several_pages(ctx: RequestContext, request: MediaRequest, file: VideoFile) -> None:
    """Refuses a TIFF with several pages, whose first one FFmpeg would take for the whole video."""
    if image := metadata.open_file(_content_of(file)):
        with naming_image_errors(request):
            metadata.seek_only_page(ctx.switches, image)


def _content_of(file: VideoFile) -> bytes:
    return file if isinstance(file, bytes) else Path(file).read_bytes()


def _open_webp(ctx: RequestContext, request: MediaRequest, file: VideoFile) -> VideoHandle:
    with naming_image_errors(request):
        animation = webp.Animation(_content_of(file), ctx.raise_if_cancelled)
    count = len(animation.timestamps)
    if count == 0 or animation.is_too_large:
        raise load_error(request, f"an animated WebP of this size cannot have {count} frames. Send an MP4")
    probe = VideoProbe(
        count, count / animation.duration, animation.size_hw, fixes=frozenset({"animated_webp"})
    )
    if "frame_times" in ctx.switches:
        probe = _with_frame_times(ctx, probe, animation.timestamps)
    return VideoHandle(probe, frames=animation)


def _as_a_player_shows(
    ctx: RequestContext, probe: VideoProbe, file: VideoFile, decoder: "VideoDecoder"
) -> VideoProbe:
    """Returns the probe with the mirroring and the stretching that the file asks for.
    torchcodec only turns.
    """
    display = container.read_display(file, decoder.stream_index)
    is_sideways = round(getattr(decoder.metadata, "rotation", None) or 0) % 180 == 90
    if display.is_mirrored and "mirrored_videos" in ctx.switches:
        # The turn follows from where the matrix takes a row, so it is the stored columns that run backwards.
        probe = replace(probe, flip_axis=-1 if is_sideways else -2, fixes=probe.fixes | {"mirrored_videos"})
    pixel_aspect = display.pixel_aspect or float(decoder.metadata.pixel_aspect_ratio or 1)
    if not is_stretched(pixel_aspect):
        return probe
    size_hw = shown_hw(probe.size_hw, 1 / pixel_aspect if is_sideways else pixel_aspect)
    if "pixel_shape" not in ctx.switches:
        return replace(probe, shown_hw=size_hw)
    return replace(probe, size_hw=size_hw, stored_hw=probe.size_hw, fixes=probe.fixes | {"pixel_shape"})


def _with_true_timing(ctx: RequestContext, handle: VideoHandle, decoder: "VideoDecoder") -> VideoHandle:
    """Returns the handle with the fixes for the order, the number and the times of its frames."""
    probe = handle.probe
    file = handle.file
    index = packets.PacketIndex(file)
    timestamps: list[float] = []
    if "frame_order" in ctx.switches and packets.is_misread_by_seeking(index):
        probe = replace(probe, fixes=frozenset({"frame_order"}))
        if estimated := packets.estimated_times(index):
            *timestamps, end = estimated
            probe = replace(probe, fps=round(len(timestamps) / (end - timestamps[0]), 6))

    start = decoder.metadata.begin_stream_seconds
    if (
        "trimmed_videos" in ctx.switches
        and start
        and start <= packets.NO_TIME
        and container.is_matroska(file)
    ):
        # A file that was cut without encoding starts with packets that have no time. torchcodec lists them
        # first.
        known = index.known_times()
        end = decoder.metadata.end_stream_seconds
        if known and end > known[0]:
            handle = replace(handle, skipped_packets=probe.num_frames - len(known))
            fps = round(len(known) / (end - known[0]), 6)
            probe = replace(probe, num_frames=len(known), fps=fps, fixes=frozenset({"trimmed_videos"}))

    if "frame_times" in ctx.switches and probe.fps:
        probe = _with_frame_times(ctx, probe, timestamps or index.known_times())
    return replace(handle, probe=probe, packet_index=index)


def _with_frame_times(ctx: RequestContext, probe: VideoProbe, shown_at: list[float]) -> VideoProbe:
    """Returns the probe with each frame's own time, if the rate varies. Stock divides by the average rate."""
    timestamps = tuple(round(time - shown_at[0], 6) for time in shown_at)
    is_steady = all(abs(time - index / probe.fps) <= _TIME_TOLERANCE for index, time in enumerate(timestamps))
    if is_steady or len(timestamps) != probe.num_frames:
        return probe
    if not ctx.family.states_times:  # then only a range and the media details follow them
        return replace(probe, shown_at=timestamps)
    return replace(probe, timestamps=timestamps, fixes=probe.fixes | {"frame_times"})
