"""Stock does not tell Qwen2.5-VL's processor how it sampled a video, so that assumes 24 frames a second."""

from typing import Any

import torch

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.video_limits import rate_of_frames


def metadata(call: Call, loaded: upstream.Loaded) -> dict[str, Any]:
    if (
        not call.video_metadata
        or not call.is_for("Qwen2_5_VLProcessor")
        or not call.patch.corrects("video_time")
    ):
        return {}
    return {
        "video_metadata": [
            known or _of_frames(video) for known, video in zip(call.video_metadata, loaded.videos)
        ]
    }


def on_an_encoder(call: Call, result: Any) -> None:
    """There stock assumes the rate that it was asked for, which a short or a long clip does not get."""
    if (
        not call.video_metadata
        or not call.is_for("Qwen2_5_VLProcessor")
        or "second_per_grid_ts" not in result
    ):
        return
    rates = [len(one["frames_indices"]) / one["total_num_frames"] * one["fps"] for one in call.video_metadata]
    seconds = torch.tensor([call.processor.video_processor.temporal_patch_size / rate for rate in rates])
    if not seconds.equal(result["second_per_grid_ts"]) and call.patch.corrects("video_time"):
        result["second_per_grid_ts"] = seconds


def _of_frames(video: Any) -> dict[str, Any]:
    return {
        "fps": rate_of_frames({}),
        "total_num_frames": len(video),
        "frames_indices": list(range(len(video))),
    }
