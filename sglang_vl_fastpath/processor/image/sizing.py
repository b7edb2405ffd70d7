"""Plans an image's size, from the checkpoint's bounds and the request's options."""

import math

import torch
from PIL import Image
from torchvision.transforms.functional import resize, to_pil_image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.processor.inputs.options import MediaOptions
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig
from sglang_vl_fastpath.processor.models.sizing import (
    MAKERS_FEWEST_TOKENS,
    MOST_ASPECT_RATIO,
    resized_as_asked,
    rounded_within,
    shown_hw,
)
from sglang_vl_fastpath.processor.plan import Plan, Resize

Pixels = Image.Image | torch.Tensor  # a decoded image

_CHANNELS = (1, 3, 4)


def plan_image(
    config: HfProcessorConfig, source_hw: SizeHW, pixel_aspect: float, options: MediaOptions
) -> Plan:
    """Returns the plan. As in qwen-vl-utils, options mean one resize, which transformers leaves as it is."""
    size_hw = shown_hw(source_hw, pixel_aspect)
    target_hw = _requested_hw(config, size_hw, options) if options.is_set else None
    if target_hw is None and size_hw != source_hw:
        return Plan(config, source_hw, Resize(config.resized_hw(size_hw)))
    if target_hw is None:
        return Plan(config, source_hw)
    is_below_the_floor = config.resized_hw(target_hw) != target_hw
    return Plan(config.without_floor if is_below_the_floor else config, source_hw, Resize(target_hw))


def _requested_hw(config: HfProcessorConfig, size_hw: SizeHW, options: MediaOptions) -> SizeHW | None:
    """Returns the size under the request's options, or None if it is the one that the server gives anyway."""
    frames = config.temporal_patch_size if config.bounds_count_all_frames else 1
    floor = (config.pixel_bounds[0] or 1) / frames
    ceiling = (config.pixel_bounds[1] or math.inf) / frames
    if options.resized_hw:
        return resized_as_asked(options.resized_hw, config.factor, ceiling)

    least, most = options.frame_bounds(frames)
    most = min(most, ceiling)
    if options.keeps_its_size:
        least = least or 1
    elif not least:  # the server's floor is a default, which a lower `max_pixels` sets aside
        least = floor if floor <= most else MAKERS_FEWEST_TOKENS * config.factor**2
    usual_hw = smart_resize(*size_hw, config.factor, floor, ceiling)
    asked_hw = smart_resize(*size_hw, config.factor, min(least, most), most)
    if asked_hw == usual_hw:
        return None
    # Rounding may have passed the processor's limit on the aspect ratio, or the server's ceiling.
    height, width = (min(side, MOST_ASPECT_RATIO * min(asked_hw)) for side in asked_hw)
    asked_hw = rounded_within((height, width), config.factor, 0, ceiling)
    return None if asked_hw == usual_hw else asked_hw


def size_of(pixels: Pixels) -> SizeHW:
    if isinstance(pixels, Image.Image):
        return pixels.height, pixels.width
    *_, height, width = _channels_first(pixels).shape
    return height, width


def pre_resized(pixels: Pixels, plan: Plan) -> Pixels:
    """Returns the image after the plan's `pre_resize`. On a CPU that is Pillow's, as in qwen-vl-utils."""
    if plan.pre_resize is None:
        return pixels
    if isinstance(pixels, torch.Tensor):
        pixels = _channels_first(pixels)
        if pixels.is_cpu:
            pixels = to_pil_image(pixels).convert("RGB")
    return resize(pixels, list(plan.pre_resize.size_hw), plan.pre_resize.filter)


def _channels_first(image: torch.Tensor) -> torch.Tensor:
    if image.dim() != 3 or len(image) in _CHANNELS:
        return image
    return image.permute(2, 0, 1)
