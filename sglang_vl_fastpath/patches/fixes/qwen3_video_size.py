"""Stock sizes Qwen3-VL's frames for Qwen2-VL's patches, and transformers then resizes them again."""

import os
from collections.abc import Mapping
from typing import Any

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes import video_limits
from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.image_limits import servers_bounds

_TOKENS_A_FRAME = {"min_pixels": 128, "max_pixels": 768}  # qwen-vl-utils' limits
_TOKENS_A_CLIP = 128000 * 0.9


def is_on(call: Call) -> bool:
    return call.is_for("Qwen3VLProcessor") and call.patch.sibling("qwen3_video_size") is not None


def set_limits(call: Call, arguments: dict[str, Any]) -> None:
    """Change the `arguments` of stock's `preprocess_video`."""
    pixels = call.processor.video_processor
    arguments["image_factor"] = factor = pixels.patch_size * pixels.merge_size
    limits = {name: tokens * factor**2 for name, tokens in _TOKENS_A_FRAME.items()}
    total = min(_TOKENS_A_CLIP * factor**2, float(os.environ.get("VIDEO_MAX_PIXELS", "inf")))
    arguments["video_config"] = limits | {"total_pixels": total} | arguments["video_config"]


def clip_pixels(call: Call) -> int:
    """The checkpoint's limit on all frames together, unless the operator has set one."""
    config = call.owner.video_config
    _, most = servers_bounds(call.processor.video_processor, {"size": config.get("size")})
    total = config.get("total_pixels") or float(os.environ.get("VIDEO_MAX_PIXELS", 0))  # of one frame in two
    return int(most if config.get("size") else max(most, 2 * total))


def within_the_limit(
    call: Call, reader: upstream.Reader, config: Mapping[str, Any], factor: int
) -> Mapping[str, Any]:
    most = clip_pixels(call) / video_limits.frames_for_qwen(reader, config)
    return video_limits.at_most(reader, config, most, factor)


def final_size(call: Call) -> dict[str, Any]:
    """The option with which transformers' processor leaves frames within the limit as they are."""
    return {"size": {"shortest_edge": 1, "longest_edge": clip_pixels(call)}} if is_on(call) else {}


def no_second_resize(call: Call, options: Mapping[str, Any]) -> dict[str, Any]:
    """A `size` that the operator has set still holds."""
    config = options.get("processor_video_config")
    return (
        {"processor_video_config": size | config} if config is not None and (size := final_size(call)) else {}
    )
