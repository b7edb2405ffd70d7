"""What SGLang's loader is given, and what it makes of an image or a video."""

import dataclasses
import importlib
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream

Prepared = tuple[torch.Tensor, object]  # a video's frames, and their metadata
FrameList = list | tuple | np.ndarray | torch.Tensor  # which the loader passes on as it is


class Recipe(NamedTuple):
    """Takes the place of Qwen's `preprocess_video`, with the same arguments."""

    prepare: Callable[..., Prepared]
    interpolation: InterpolationMode


def is_reader(video: object) -> TypeGuard[upstream.Reader]:
    return isinstance(video, load(upstream.Decoding).VideoDecoderWrapper)


def wrap_decoder(reader: Any, wrap: Callable[[Any], object]) -> Any:
    """Also the decoder that SGLang 1.0 opens on the CPU when the GPU is full."""
    reader._decoder, reader._num_decode_threads = wrap(reader._decoder), 1  # so that stock opens no other
    if hasattr(reader, "on_cpu"):
        # An earlier wrap's, or stock's own. A cycle through `reader` would keep the decoder open.
        reopen = vars(reader).get("on_cpu") or partial(type(reader).on_cpu, weakref.proxy(reader))
        reader.on_cpu = lambda: wrap_decoder(reopen(), wrap)
    return reader


def size_of(image: Any) -> tuple[int, ...]:
    return tuple(image.shape[-2:]) if isinstance(image, torch.Tensor) else (image.height, image.width)


def url_of(given: object) -> object:
    """An item without its options."""
    return (
        given.get("url", given.get("image", given))
        if isinstance(given, dict)
        else getattr(given, "url", given)
    )


def with_url(given: Any, url: object) -> object:
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        return dataclasses.replace(given, url=url)
    return given | {"url": url} if isinstance(given, dict) else url


def has_packets(fix: AppliedPatch | None) -> bool:
    """Whether SGLang's decoder lets us read a clip packet by packet. If not, `fix` says so."""
    is_torchcodec = load(upstream.Decoding)._BACKEND == "torchcodec"
    if is_torchcodec and hasattr(importlib.import_module("torchcodec.decoders"), "Demuxer"):
        return True
    if fix:
        fix.step_aside("it needs torchcodec with a Demuxer, as in 0.17, and FFmpeg's libraries")
    return False


def pixels_by_kind(images: Sequence[object], videos: Sequence[object]) -> dict[str, int]:
    """Of the media that is still to be resized. A stand-in has none."""
    kinds = {"image": images, "video": videos}
    return {kind: sum(map(_pixels, media or ())) for kind, media in kinds.items()}


def _pixels(media: object) -> int:
    if isinstance(media, Image.Image):
        return media.width * media.height
    if isinstance(media, list | tuple):
        return sum(_pixels(frame) for frame in media if not isinstance(frame, list | tuple))
    return math.prod(media.shape) // 3 if isinstance(media, np.ndarray | torch.Tensor) else 0
