"""Arithmetic on sizes and numbers of frames that all families share."""

import math

from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.common.media import SizeHW

FRAMES_A_STEP = 2  # in one time step of a grid. `total_pixels` counts them as one frame
USUAL_FPS = 2.0  # at which a file is sampled, and which a list of frames is taken to have
MOST_FRAMES = 2048  # the most that SGLang samples by default for any of these models, and a request's limit
MAKERS_FEWEST_TOKENS = 4  # qwen-vl-utils' bounds for an image
_MAKERS_MOST_TOKENS = 16384
MOST_ASPECT_RATIO = 200  # transformers refuses a thinner image


def whole_steps(frames: float) -> int:
    """Returns the number of frames rounded down to whole time steps, of which there is at least one."""
    return max(int(frames) // FRAMES_A_STEP * FRAMES_A_STEP, FRAMES_A_STEP)


def rounded_within(size_hw: SizeHW, factor: int, min_pixels: float, max_pixels: float) -> SizeHW:
    """Returns the nearest size in whole tokens that has this shape and lies within the bounds."""
    height, width = (max(side, factor) for side in size_hw)
    return smart_resize(height, width, factor, min_pixels, max_pixels)


def resized_as_asked(asked_hw: SizeHW, factor: int, ceiling: float) -> SizeHW:
    """Returns the size that qwen-vl-utils makes of `resized_height` and `resized_width`, within a ceiling."""
    if max(asked_hw) > MOST_ASPECT_RATIO * min(asked_hw):
        raise ValueError(
            f"resized_height and resized_width may differ by a factor of {MOST_ASPECT_RATIO} at most."
        )
    token = factor**2
    size_hw = rounded_within(asked_hw, factor, MAKERS_FEWEST_TOKENS * token, _MAKERS_MOST_TOKENS * token)
    return rounded_within(size_hw, factor, 0, ceiling)


def is_stretched(pixel_aspect: float) -> bool:
    """Returns whether to follow a pixel's shape. Encoders also write nearly square and absurd ones."""
    return 1.02 < max(pixel_aspect, 1 / pixel_aspect) <= 8


def shown_hw(stored_hw: SizeHW, pixel_aspect: float) -> SizeHW:
    """Returns the size with square pixels. One side grows, so that no detail is lost before the resize."""
    height, width = stored_hw
    if pixel_aspect >= 1:
        return height, round(width * pixel_aspect)
    return round(height / pixel_aspect), width


def fitting_floor(size_hw: SizeHW, min_pixels: float, max_pixels: float, factor: int) -> float:
    """Returns `min_pixels`, lowered until enlarging a frame and rounding it up stays within `max_pixels`."""

    def enlarged_pixels(target: float) -> int:
        scale = math.sqrt(target / math.prod(size_hw))
        return math.prod(math.ceil(side * scale / factor) * factor for side in size_hw)

    rounded_pixels = math.prod(max(round(side / factor), 1) * factor for side in size_hw)
    if rounded_pixels >= min_pixels:  # the frame is not enlarged
        return min_pixels
    while min_pixels > 1 and enlarged_pixels(min_pixels) > max_pixels:
        min_pixels *= 0.98
    return min_pixels
