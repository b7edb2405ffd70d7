"""A video that arrives as frames. Stock takes only some forms, on some models, and only alone."""

import asyncio
import functools
import mimetypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import FrameList, url_of, with_url
from sglang_vl_fastpath.patches.fixes import video_limits
from sglang_vl_fastpath.patches.fixes.call import Call, Options

_MOST_FRAMES = 768  # as for a file
_SEQUENCE = "data:video/jpeg;base64,"  # and then the frames, with commas between them, as vLLM takes them
_HINT = "This model takes a video as a file, and not as these frames, unless the server has +frame_lists."
_CHANNELS = (1, 3)


def split_sequences(call: Call) -> None:
    for place, given in enumerate(call.media["video"]):
        url = url_of(given)
        if isinstance(url, str) and url.startswith(_SEQUENCE) and url.find(",", len(_SEQUENCE)) > 0:
            if not call.patch.sibling("frame_lists"):
                _corrects(call)
                continue
            frames = url[len(_SEQUENCE) :].split(",", _MOST_FRAMES)
            call.media["video"][place] = with_url(given, [f"data:image/jpeg;base64,{one}" for one in frames])


async def as_reader(call: Call, video: object, options: Options) -> upstream.Reader | None:
    """The frames in a form that stock's code for files can size. None if stock does well without."""
    if not isinstance(video, FrameList) or job.is_stand_in(video) or _suits_stock(call, video, options):
        return None
    if not _corrects(call):
        if call.is_checked and call.is_for("Qwen3VLProcessor"):
            raise ValueError("The video cannot be read.")
        return None
    if not 0 < len(video) <= _MOST_FRAMES:
        count = f"more than {_MOST_FRAMES}" if len(video) else "none"
        raise ValueError(f"A video must have 1 to {_MOST_FRAMES} frames, and this one has {count}.")
    [first] = await _load(call, video[:1])
    if call.patch.traits["limits_decoded_bytes"] and not _frame_shape(video):  # they are still to be decoded
        load(upstream.DecodingBudget).check_decoded_bytes(len(video) * first.nbytes)
    frames = [first, *await _load(call, video[1:], first.shape)]
    return _reader_class()([*frames, *frames[-1:] * (len(frames) % 2)], video_limits.rate_of_frames(options))


def is_of_frames(reader: upstream.Reader) -> bool:
    return isinstance(reader, _reader_class())


def lay_out_alike(call: Call, loaded: upstream.Loaded) -> None:
    """transformers reads all of a request's videos in the way of the first."""
    videos: list[Any] = loaded.videos or []
    shapes = list(map(_frame_shape, videos))
    if len(videos) < 2 or not all(shapes):
        return
    are_lists = [isinstance(video, list | tuple) for video in videos]
    is_mixed = len({shape[0] in _CHANNELS for shape in shapes}) > 1 or any(are_lists) > are_lists[0]
    if is_mixed and _corrects(call):
        loaded.videos = [_channels_first(video, shape) for video, shape in zip(videos, shapes)]


async def _load(call: Call, frames: Any, shape: Sequence[int] | None = None) -> list[torch.Tensor]:
    def one(frame: object) -> torch.Tensor:
        if (pixels := _pixels(call.owner, frame)).shape != (shape or pixels.shape):
            raise ValueError("All frames of a video must have the same size.")
        return pixels

    return await asyncio.gather(
        *(asyncio.wrap_future(call.owner.io_executor.submit(one, frame)) for frame in frames)
    )


def _corrects(call: Call) -> bool:
    if not (is_on := call.patch.corrects("frame_lists")):
        call.hint = _HINT
    return is_on


def _suits_stock(call: Call, video: Any, options: Options) -> bool:
    if call.is_for("Qwen3VLProcessor") or not len(video):
        return False
    first = video[0]
    if isinstance(first, str):  # transformers opens a single name as a video
        is_a_frame = first.startswith("data:") or (mimetypes.guess_type(first)[0] or "").startswith("image/")
        return len(video) == 1 and not (is_a_frame and not first.endswith(".gif"))
    if isinstance(first, Mapping):  # GLM's own form
        return True
    if not (shape := _frame_shape(video)) or {shape[0], shape[2]}.isdisjoint(_CHANNELS):
        return False
    pixels = shape[1] * shape[2 if shape[0] in _CHANNELS else 0]
    return (len(video) > 1 or not call.is_glm) and not video_limits.bind(call, options, len(video), pixels)


def _frame_shape(video: Any) -> tuple[int, ...]:
    """Empty for what is not decoded frames."""
    first = video[0] if isinstance(video, FrameList) and len(video) else None
    if isinstance(first, Image.Image):
        return (first.height, first.width, 3) if len(first.getbands()) == 3 else ()
    return tuple(first.shape) if isinstance(first, np.ndarray | torch.Tensor) and first.ndim == 3 else ()


def _channels_first(video: Any, shape: Sequence[int]) -> torch.Tensor:
    frames = torch.as_tensor(np.stack(video) if isinstance(video, list | tuple) else video)
    return frames if shape[0] in _CHANNELS else frames.permute(0, 3, 1, 2)


def _pixels(owner: Any, frame: object) -> torch.Tensor:
    """As (height, width, 3). A URL goes through SGLang's loader, under its permissions."""
    if not isinstance(frame, np.ndarray | torch.Tensor):
        frame = owner._load_single_item(frame, load(upstream.Kinds).Modality.IMAGE)
    if not isinstance(frame, Image.Image | np.ndarray | torch.Tensor):
        raise ValueError(f"A frame must be an image, and this one is a {type(frame).__name__}.")
    pixels = torch.as_tensor(np.array(frame) if isinstance(frame, Image.Image) else frame).cpu()
    if pixels.dim() != 3 or pixels.dtype != torch.uint8 or 3 not in (pixels.shape[0], pixels.shape[2]):
        raise ValueError(
            f"A frame must be 8-bit RGB, and this one is {list(pixels.shape)} of {pixels.dtype}."
        )
    return pixels if pixels.shape[2] == 3 else pixels.permute(1, 2, 0)


@functools.cache
def _reader_class() -> Any:
    class Frames(load(upstream.Decoding).VideoDecoderWrapper):  # type: ignore[misc]
        avg_fps, frame_shape = 0.0, (0, 0)  # in the place of stock's properties

        def __init__(self, frames: Sequence[torch.Tensor], rate: float) -> None:
            self._frames, self._tc_kwargs = frames, {"device": "cpu"}
            self.avg_fps, self.frame_shape = rate, (frames[0].shape[0], frames[0].shape[1])

        def __len__(self) -> int:
            return len(self._frames)

        def get_frames_as_tensor(self, indices: list[int]) -> torch.Tensor:
            return torch.stack([self._frames[index] for index in indices])

    return Frames
