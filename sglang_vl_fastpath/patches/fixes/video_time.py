"""Stock does not tell Qwen2.5-VL's processor how it sampled a video, so that assumes 24 frames a second."""

from typing import Any

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.frame_lists import FPS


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


def _of_frames(video: Any) -> dict[str, Any]:
    return {"fps": FPS, "total_num_frames": len(video), "frames_indices": list(range(len(video)))}
