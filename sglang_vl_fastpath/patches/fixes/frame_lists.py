"""Stock gives Qwen3-VL no timing for a video that arrives as frames, and its processor then raises."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call

FPS = 2.0  # that qwen-vl-utils assumes
_SAMPLING = ("fps", "min_frames", "max_frames")
_MOST_FRAMES = 768  # as for a file


async def as_reader(call: Call, video: object) -> upstream.Reader | None:
    """The frames in a form that stock's code for files can size."""
    if not call.is_for("Qwen3VLProcessor") or not isinstance(video, list | tuple | np.ndarray | torch.Tensor):
        return None
    if not call.patch.corrects("frame_lists"):
        if not call.is_checked:
            return None
        raise ValueError(
            "This model takes a video as a file, and not as frames, unless the server has +frame_lists."
        )
    if not 0 < len(video) <= _MOST_FRAMES:
        raise ValueError(f"A video must have 1 to {_MOST_FRAMES} frames, and this one has {len(video)}.")
    loads = (call.owner.io_executor.submit(_pixels, call.owner, frame) for frame in video)
    frames = await asyncio.gather(*map(asyncio.wrap_future, loads))
    if len({frame.shape for frame in frames}) > 1:
        raise ValueError("All frames of a video must have the same size.")
    return _reader_class()([*frames, *frames[-1:] * (len(frames) % 2)])


def all_of_them(reader: upstream.Reader, config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _SAMPLING} | {"nframes": len(reader)}


def _pixels(owner: Any, frame: object) -> torch.Tensor:
    """As (height, width, 3). A URL goes through SGLang's loader, under its permissions."""
    if not isinstance(frame, np.ndarray | torch.Tensor):
        frame = owner._load_single_item(frame, load(upstream.Kinds).Modality.IMAGE)
    pixels = torch.as_tensor(np.array(frame) if isinstance(frame, Image.Image) else frame).cpu()
    if pixels.dim() != 3 or pixels.dtype != torch.uint8 or 3 not in (pixels.shape[0], pixels.shape[2]):
        raise ValueError(
            f"A frame must be 8-bit RGB, and this one is {list(pixels.shape)} of {pixels.dtype}."
        )
    return pixels if pixels.shape[2] == 3 else pixels.permute(1, 2, 0)


@functools.cache
def _reader_class() -> Any:
    class Frames(load(upstream.Decoding).VideoDecoderWrapper):  # type: ignore[misc]
        avg_fps = FPS

        def __init__(self, frames: Sequence[torch.Tensor]) -> None:
            self._frames, self._tc_kwargs = frames, {"device": "cpu"}

        def __len__(self) -> int:
            return len(self._frames)

        def get_frames_as_tensor(self, indices: list[int]) -> torch.Tensor:
            return torch.stack([self._frames[index] for index in indices])

    return Frames
