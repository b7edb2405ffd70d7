"""Plans an image's size, from the checkpoint's bounds and the request's options."""

import math

import torch
from PIL import Image
from torchvision.transforms.functional import resize, to_pil_image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.processor.inputs.options import MediaOptions
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig
from sglang_vl_fastpath.processor.models.sizing import shown_hw
from sglang_vl_fastpath.processor.plan import Plan, Resize

Pixels = Image.Image | torch.Tensor  # a decoded image

_CHANNELS = (1, 3, 4)
_MOST_ASPECT_RATIO = 200  # transformers refuses a thinner image


def plan_image(
    config: HfProcessorConfig, source_hw: SizeHW, pixel_aspect: float, options: MediaOptions
) -> Plan:
    """Returns the plan. Options mean one resize, as in qwen-vl-utils, after which transformers changes
    nothing.
    """
    size_hw = shown_hw(source_hw, pixel_aspect)
    target_hw = _requested_hw(config, size_hw, options) if options.is_set else None
    if target_hw is None and size_hw != source_hw:
        target_hw = config.resized_hw(size_hw)
    return Plan(config, source_hw, Resize(target_hw) if target_hw else None)


def _requested_hw(config: HfProcessorConfig, size_hw: SizeHW, options: MediaOptions) -> SizeHW | None:
    """Returns the size under the request's options, or None if it is the one that the server gives anyway."""
    frames = config.temporal_patch_size if config.bounds_count_all_frames else 1
    floor = (config.pixel_bounds[0] or 1) / frames
    ceiling = (config.pixel_bounds[1] or math.inf) / frames
    least, most = options.frame_bounds(frames)
    most = min(max(most, floor), ceiling)
    least = min(max(least, floor), most)
    usual_hw = smart_resize(*size_hw, config.factor, floor, ceiling)
    asked_hw = smart_resize(*size_hw, config.factor, least, most)
    if asked_hw == usual_hw:
        return None
    # Rounding may have passed the processor's limit on the aspect ratio, or one of the server's bounds.
    height, width = (min(side, _MOST_ASPECT_RATIO * min(asked_hw)) for side in asked_hw)
    asked_hw = smart_resize(height, width, config.factor, floor, ceiling)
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
