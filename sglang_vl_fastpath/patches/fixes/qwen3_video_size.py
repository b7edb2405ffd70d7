"""Stock sizes Qwen3-VL's frames for Qwen2-VL's patches, and transformers then resizes them again."""

import os
from collections.abc import Mapping
from typing import Any

from torchvision.transforms import InterpolationMode

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import Recipe, is_reader
from sglang_vl_fastpath.patches.fixes.call import Call

_TOKENS_A_FRAME = {"min_pixels": 128, "max_pixels": 768}  # qwen-vl-utils' limits
_TOKENS_A_CLIP = 128000 * 0.9
_ANY_SIZE = {"shortest_edge": 1, "longest_edge": 1 << 40}


def corrects(call: Call, video: object) -> bool:
    return call.is_for("Qwen3VLProcessor") and is_reader(video) and call.patch.corrects("qwen3_video_size")


def prepare(call: Call, arguments: dict[str, Any]) -> Recipe | None:
    """Change the `arguments` of stock's `preprocess_video`, and say what is to run in its place."""
    pixels = call.processor.video_processor
    arguments["image_factor"] = factor = pixels.patch_size * pixels.merge_size
    limits = {name: tokens * factor**2 for name, tokens in _TOKENS_A_FRAME.items()}
    if not call.patch.traits["sizes_qwen3_video"]:  # stock's function then gives the right size, bilinearly
        total = min(_TOKENS_A_CLIP * factor**2, float(os.environ.get("VIDEO_MAX_PIXELS", "inf")))
        arguments["video_config"] = limits | {"total_pixels": total} | arguments["video_config"]
        return None
    arguments["video_config"] = limits | arguments["video_config"]
    return Recipe(load(upstream.Qwen3Video).preprocess_qwen3_vl_video_sync, InterpolationMode.BICUBIC)


def final_size(call: Call) -> dict[str, Any]:
    """The option with which transformers' processor leaves the frames as they are."""
    is_on = call.is_for("Qwen3VLProcessor") and call.patch.sibling("qwen3_video_size")
    return {"size": _ANY_SIZE} if is_on else {}


def no_second_resize(call: Call, options: Mapping[str, Any]) -> dict[str, Any]:
    """A `size` that the operator has set still holds."""
    config = options.get("processor_video_config")
    return (
        {"processor_video_config": size | config} if config is not None and (size := final_size(call)) else {}
    )
