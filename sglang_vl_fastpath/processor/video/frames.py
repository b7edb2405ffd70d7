"""Opens a video that arrives as frames. Stock takes only some forms, on some models, and only alone."""

import asyncio
import mimetypes
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.image import decode as image_decode
from sglang_vl_fastpath.processor.image import png
from sglang_vl_fastpath.processor.image.decode import ImageHandle
from sglang_vl_fastpath.processor.inputs import loading
from sglang_vl_fastpath.processor.inputs.data_urls import MOST_FRAMES
from sglang_vl_fastpath.processor.inputs.digests import digest_bytes, key_of
from sglang_vl_fastpath.processor.inputs.options import MediaOptions
from sglang_vl_fastpath.processor.models.sizing import FRAMES_A_STEP, USUAL_FPS, shown_hw
from sglang_vl_fastpath.processor.plan import Plan, VideoProbe
from sglang_vl_fastpath.processor.types import FrameList, MediaRequest
from sglang_vl_fastpath.processor.validation.errors import naming_image_errors
from sglang_vl_fastpath.processor.video.probe import VideoHandle

_CHANNELS = (1, 3)
_MOST_NORMALISED = 4  # no pixel is further from the mean, in standard deviations
_UNEQUAL_SIZES = "All frames of a video must have the same size."
_loading_an_image = threading.Lock()


def is_frame_list(request: MediaRequest) -> bool:
    return request.kind == "video" and isinstance(request.url, FrameList)


def are_covered(ctx: RequestContext, requests: Sequence[MediaRequest]) -> bool:
    """Returns whether our path gives each list of frames stock's result, or has the fix for it."""
    lists = list(filter(is_frame_list, requests))
    if not lists:
        return True
    if any(_names_a_file(request.url) for request in lists):
        return False
    are_alike = _are_laid_out_alike([request.url for request in requests if request.kind == "video"])
    if "frame_lists" not in ctx.switches:
        return are_alike and all(_is_ready(ctx, request) for request in lists)
    if not are_alike:
        ctx.switches.count_fast("frame_lists")
    return True


def _names_a_file(video: object) -> bool:
    """Returns whether it is a list of one name, which transformers opens as a video."""
    if not (isinstance(video, list | tuple) and len(video) == 1 and isinstance(video[0], str)):
        return False
    name = video[0]
    is_a_frame = name.startswith("data:") or (mimetypes.guess_type(name)[0] or "").startswith("image/")
    return not is_a_frame or name.endswith(".gif")


def _are_laid_out_alike(videos: Sequence[object]) -> bool:
    """Returns whether transformers reads each video rightly. It takes all to be laid out as the first is."""
    if len(videos) < 2:
        return True
    layouts = set()
    for video in videos:
        if not isinstance(video, FrameList) or len(video) == 0:
            return False
        has_channels_first = np.shape(video[0])[:1] in ((1,), (3,))
        layouts.add((type(video), type(video[0]), has_channels_first))
    return len(layouts) == 1


def _is_ready(ctx: RequestContext, request: MediaRequest) -> bool:
    """Returns whether stock serves these frames rightly as they are, if they are the request's only video."""
    video = cast(FrameList, request.url)
    if not ctx.family.stock_takes_ready_frames or len(video) == 0:
        return False
    if isinstance(video[0], Mapping):  # GLM's own form
        return ctx.family.stock_has_channels_last
    size_hw = _decoded_hw(video[0])
    is_too_short = (
        len(video) < FRAMES_A_STEP and ctx.configs["video"].processor_config.bounds_count_all_frames
    )
    return (
        size_hw is not None
        and not is_too_short
        and not _options_bind(ctx, request.options, len(video), size_hw)
    )


def _options_bind(ctx: RequestContext, options: MediaOptions, count: int, size_hw: SizeHW) -> bool:
    """Returns whether the options change a video of so many frames of this size."""
    counts_all_frames = ctx.configs["video"].processor_config.bounds_count_all_frames
    least, most = options.frame_bounds(count if counts_all_frames else 1)
    fits = least <= size_hw[0] * size_hw[1] <= min(most, options.share_of_total_pixels(count))
    has_own_times = _fps_of(options) != USUAL_FPS or options.raw_fps or options.video_metadata
    return bool(
        not fits
        or count > options.most_frames()
        or options.resized_hw
        or options.has_range
        or (has_own_times and ctx.family.uses_times)
    )


def _fps_of(options: MediaOptions) -> float:
    if options.video_metadata:
        return options.video_metadata.sampled_fps
    return options.sample_fps or options.fps or USUAL_FPS


def _timestamps(options: MediaOptions, count: int) -> tuple[float, ...] | None:
    """Returns the times of the frames and of a repeated last one, or None if they follow from the rate."""
    padding = count % FRAMES_A_STEP
    if options.video_metadata:
        timestamps = options.video_metadata.timestamps(count)
        return timestamps + timestamps[-1:] * padding
    if options.raw_fps:
        return tuple(index / options.raw_fps for index in range(count + padding))
    return None


def _is_sized(ctx: RequestContext, video: FrameList, options: MediaOptions, size_hw: SizeHW) -> bool:
    """Returns whether the frames are qwen-vl-utils' result, which must not be sized a second time."""
    if not isinstance(video, np.ndarray | torch.Tensor):
        return False
    factor = ctx.configs["video"].processor_config.factor
    has_its_marks = _is_floating(video) or options.takes_every_frame or options.video_metadata
    return bool(has_its_marks) and not any(side % factor for side in size_hw)


def _is_floating(frames: object) -> bool:
    if isinstance(frames, torch.Tensor):
        return frames.is_floating_point()
    return isinstance(frames, np.ndarray) and frames.dtype.kind == "f"


def _check_floats(video: FrameList) -> None:
    """Refuses frames that were scaled to 1 or normalised, which would all turn black."""
    floating = [torch.as_tensor(frame) for frame in video if _is_floating(frame)]
    if any(frame.numel() and frame.max() > _MOST_NORMALISED for frame in floating):
        return
    if any(not torch.equal(frame, frame.round()) for frame in floating):
        raise ValueError("Frames of floats must have values from 0 to 255, and these seem to be rescaled.")


def _decoded_hw(frame: object) -> SizeHW | None:
    """Returns the size of a frame that came decoded, or None for any other."""
    if isinstance(frame, Image.Image):
        return (frame.height, frame.width) if len(frame.getbands()) == 3 else None
    if not isinstance(frame, np.ndarray | torch.Tensor) or frame.ndim != 3:
        return None
    if frame.shape[0] in _CHANNELS:
        return frame.shape[1], frame.shape[2]
    if frame.shape[2] in _CHANNELS:
        return frame.shape[0], frame.shape[1]
    return None


def open_list(ctx: RequestContext, request: MediaRequest) -> VideoHandle:
    """Returns the open video, from the header of its first frame. Runs in a loader's thread."""
    video = cast(FrameList, request.url)
    options, _ = ctx.family.with_server_limits(ctx.configs["video"], request.options)
    if _is_ready(ctx, replace(request, options=options)):
        if isinstance(video[0], Mapping) and request.options.is_set:
            raise ValueError(
                f"Frames in GLM's frame_image form take no options, such as {request.options.names[0]}."
            )
        return _open_ready_frames(video, options)
    if not 0 < len(video) <= MOST_FRAMES:
        count = f"more than {MOST_FRAMES}" if len(video) else "none"
        raise ValueError(f"A video must have 1 to {MOST_FRAMES} frames, and this one has {count}.")
    _check_floats(video)
    frames = ListedFrames(ctx, request)
    size_hw = shown_hw(frames.size_hw, frames.pixel_aspect)
    probe = VideoProbe(
        num_frames=len(video) + len(video) % FRAMES_A_STEP,  # the last frame fills the last time step
        fps=_fps_of(options),
        size_hw=size_hw,
        origin="list",
        timestamps=_timestamps(options, len(video)),
        fixes=frozenset({"frame_lists"}),
        stored_hw=frames.size_hw if size_hw != frames.size_hw else None,
        is_sized=_is_sized(ctx, video, options, size_hw),
    )
    return VideoHandle(probe, frames=frames)


def _open_ready_frames(video: FrameList, options: MediaOptions) -> VideoHandle:
    fps = 0.0
    if isinstance(video[0], Mapping):
        video, metadata = upstream.load(upstream.GlmModule).preprocess_video_frames_sync(video)
        fps = metadata["fps"]
        if not fps:
            raise ValueError("The frames of a video need timestamps that rise.")
    size_hw = _decoded_hw(video[0])
    if size_hw is None:
        raise ValueError("A frame must be an RGB image.")
    count = len(video)
    timestamps = _timestamps(options, count) or tuple(index / _fps_of(options) for index in range(count))
    return VideoHandle(VideoProbe(count, fps, size_hw, "ready", timestamps[:count]), ready_frames=video)


async def fetch_sampled(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> None:
    """Gets the bytes of the listed frames that the plan takes, and leaves most loaders to other requests."""
    frames = handle.frames
    if not isinstance(frames, ListedFrames):
        return
    indices = sorted(set(plan.frame_indices))
    threads = max(ctx.workers.num_loaders // 4, 1)
    await asyncio.gather(
        *(ctx.workers.load(frames.fetch, indices[first::threads]) for first in range(threads))
    )


class ListedFrames:
    """A list of frames, each of which is fetched and decoded only if it is asked for."""

    def __init__(self, ctx: RequestContext, request: MediaRequest) -> None:
        # JPEGs are decoded on the CPU, as by the model makers. From a GPU they would only be downloaded
        # again.
        self._ctx = replace(ctx, placement=replace(ctx.placement, gpu_image_decode=False))
        self._request = request
        self._sent = cast(FrameList, request.url)
        self._fetched: dict[int, object] = {}
        self.fixes: set[str] = set()  # those that have acted on any decoded frame
        self.fetch([0])
        first = self._open(0)
        self.pixel_aspect = first.pixel_aspect
        self.size_hw = _certain_hw(first) or _size_of(self._decode(first)[0])

    def fetch(self, indices: Sequence[int]) -> None:
        """Gets these frames' bytes through SGLang's loader. Runs in a loader's thread."""
        for index in indices:
            self._ctx.raise_if_cancelled()
            if index in self._fetched:
                continue
            frame: Any = self._sent[min(index, len(self._sent) - 1)]
            url = getattr(frame, "url", frame)
            if isinstance(url, str | bytes):
                with loading.naming_fetch_errors(self._request, url):
                    frame = loading.fetch(self._ctx.switches, "image", url)
            elif isinstance(frame, Image.Image):
                with naming_image_errors(self._request), _loading_an_image:
                    frame.load()  # one object may stand for several frames, which threads then share
            elif not isinstance(frame, np.ndarray | torch.Tensor):
                raise ValueError(f"A frame must be an image, and this one is a {type(frame).__name__}.")
            self._fetched[index] = frame

    def digest_of(self, indices: Sequence[int]) -> str | None:
        """Returns a digest of these fetched frames, or None if any of them came decoded."""
        files = [self._fetched[index] for index in indices]
        digests = [digest_bytes(file) if isinstance(file, bytes) else None for file in files]
        return key_of("frames", digests) if all(digests) else None

    def __getitem__(self, index: int) -> torch.Tensor:
        handle = self._open(index)
        if handle.file and sorted(handle.file.size) != sorted(self.size_hw):
            raise ValueError(_UNEQUAL_SIZES)  # this refuses a larger frame before it is decoded
        pixels, fixes = self._decode(handle)
        if _size_of(pixels) != self.size_hw:
            raise ValueError(_UNEQUAL_SIZES)
        self.fixes.update(fixes)
        return pixels

    def _open(self, index: int) -> ImageHandle:
        with naming_image_errors(self._request):
            return image_decode.open_image(self._ctx, self._fetched[index])

    def _decode(self, handle: ImageHandle) -> tuple[torch.Tensor, frozenset[str]]:
        """Returns the frame as (height, width, 3), and the fixes that acted on it."""
        with naming_image_errors(self._request):
            decoded, fixes = image_decode.decode_image(self._ctx, handle)
        if isinstance(decoded, Image.Image):
            return torch.from_numpy(np.array(decoded)), fixes
        pixels = decoded.cpu()
        if pixels.is_floating_point():  # as qwen-vl-utils returns them
            pixels = pixels.nan_to_num().round().clamp(0, 255).to(torch.uint8)
        if pixels.dim() != 3 or pixels.dtype != torch.uint8 or 3 not in (pixels.shape[0], pixels.shape[2]):
            raise ValueError(
                f"A frame must be 8-bit RGB, and this one is {list(pixels.shape)} of {pixels.dtype}."
            )
        has_channels_last = pixels.shape[2] == 3 and not isinstance(handle.content, bytes)
        return (pixels if has_channels_last else pixels.permute(1, 2, 0)), fixes


def _certain_hw(handle: ImageHandle) -> SizeHW | None:
    """Returns the size from the header, or None where only decoding shows whether the frame gets turned."""
    is_a_png = handle.file is not None and handle.file.format == "PNG"
    may_turn_later = (
        is_a_png and isinstance(handle.content, bytes) and not png.ends_with_pixels(handle.content)
    )
    return None if handle.header.is_sideways or may_turn_later else image_decode.upright_hw(handle)


def _size_of(frame: torch.Tensor) -> SizeHW:
    return frame.shape[0], frame.shape[1]
