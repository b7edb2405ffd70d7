"""Stock truncates the numbers of a Qwen video's frames, and resizes them bilinearly.

qwen-vl-utils, with which the models were trained, rounds the numbers and resizes bicubically.
"""

from functools import partial

import numpy as np
import torch
from torchvision.transforms.functional import InterpolationMode, resize

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import Prepared, Recipe
from sglang_vl_fastpath.patches.fixes import video_limits
from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.video_limits import Config


def for_qwen2(call: Call, reader: upstream.Reader, config: Config) -> Recipe | None:
    """None if stock's frames are the same, or are to stay."""
    if not call.is_for("Qwen2VLProcessor", "Qwen2_5_VLProcessor"):
        return None
    if not call.patch.cares_about("qwen2_video_frames"):
        return None
    numbers = _numbers(reader, config)
    is_same = numbers == np.linspace(0, len(reader) - 1, len(numbers), dtype=np.int64).tolist() and (
        _size(reader.frame_shape, len(numbers), config, video_limits.STOCKS_FACTOR) == reader.frame_shape
    )
    return None if is_same or not call.patch.corrects("qwen2_video_frames") else as_in_utils(call)


def as_in_utils(call: Call) -> Recipe:
    return Recipe(partial(_prepare, call.patch.traits["sizes_qwen3_video"]), InterpolationMode.BICUBIC)


def _numbers(reader: upstream.Reader, config: Config) -> list[int]:
    count = video_limits.frames_for_qwen(reader, config)
    return torch.linspace(0, len(reader) - 1, count, device="cpu").round().long().tolist()


def _size(sides: tuple[int, ...], frames: int, config: Config, factor: int) -> tuple[int, int]:
    fit = load(upstream.QwenSizes).smart_resize
    if {"resized_height", "resized_width"} <= config.keys():
        return fit(config["resized_height"], config["resized_width"], factor=factor)
    least, most = video_limits.pixels_for_qwen(config, frames)
    return fit(*sides, factor=factor, min_pixels=least, max_pixels=most)


def _prepare(
    can_retry: bool,
    reader: upstream.Reader,
    video_config: Config,
    image_factor: int = video_limits.STOCKS_FACTOR,
    retry_on_cpu_after_gpu_oom: bool = False,
) -> Prepared:
    """The frames stay 8-bit, and on the device that decoded them."""
    decode, shrink = reader.get_frames_as_tensor, resize
    if can_retry:
        steps, retries = load(upstream.QwenFrames), retry_on_cpu_after_gpu_oom
        decode = partial(steps._decode_frames, reader, retry_on_cpu_after_gpu_oom=retries)
        shrink = partial(steps._resize_frames, retry_on_cpu_after_gpu_oom=retries)
    numbers = _numbers(reader, video_config)
    frames = decode(numbers).permute(0, 3, 1, 2)
    size = _size(frames.shape[2:], len(numbers), video_config, image_factor)
    metadata = {"fps": reader.avg_fps, "total_num_frames": len(reader), "frames_indices": numbers}
    return shrink(frames, list(size), interpolation=InterpolationMode.BICUBIC), metadata
