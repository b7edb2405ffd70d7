"""Reads a Pillow image's pixels with one plain copy."""

import functools

import numpy as np
import torch
from PIL import Image


def to_tensor(image: Image.Image) -> torch.Tensor:
    """Returns an RGB image as uint8 (1, 3 or 4, height, width). A fourth channel is padding."""
    array = _padded(image) if _can_paste() else np.array(image)
    return torch.from_numpy(array)[None].permute(0, 3, 1, 2)


def _padded(image: Image.Image) -> np.ndarray:
    # Pillow stores four bytes a pixel, and torch resizes that form; packing them costs more than the resize.
    image.load()
    array = np.empty((image.height, image.width, 4), np.uint8)
    Image.frombuffer("RGBX", image.size, array, "raw", "RGBX", 0, 1).im.paste(image.im, (0, 0, *image.size))
    return array


@functools.cache
def _can_paste() -> bool:
    """Returns whether a paste reaches the buffer, which Pillow does not promise."""
    sample = np.arange(101, 161, dtype=np.uint8).reshape(4, 5, 3)
    try:
        return np.array_equal(_padded(Image.fromarray(sample))[..., :3], sample)
    except (AttributeError, TypeError, ValueError):
        return False
