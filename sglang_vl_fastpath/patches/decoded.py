"""What SGLang's loader makes of an image or a video."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torchvision.transforms import InterpolationMode

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream

Prepared = tuple[torch.Tensor, object]  # a video's frames, and their metadata


class Recipe(NamedTuple):
    """Takes the place of Qwen's `preprocess_video`, with the same arguments."""

    prepare: Callable[..., Prepared]
    interpolation: InterpolationMode


def is_reader(video: object) -> TypeGuard[upstream.Reader]:
    return isinstance(video, load(upstream.Decoding).VideoDecoderWrapper)


def size_of(image: Any) -> tuple[int, ...]:
    return tuple(image.shape[-2:]) if isinstance(image, torch.Tensor) else (image.height, image.width)
