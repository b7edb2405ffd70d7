"""GLM's video decoding, streamed and resized frame by frame."""

from typing import Any

import torch

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.ops.pixels import allocate
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import Prepared
from sglang_vl_fastpath.patches.families import GLM
from sglang_vl_fastpath.patches.frontend.clips import Clip, can_stream
from sglang_vl_fastpath.patches.frontend.pixels import resize_to, resized_shape

# With any other key, the processor might resize differently than its own attributes say.
_SAMPLING_KEYS = {
    "fps",
    "max_frames",
    "max_tokens_per_frame",
    "_max_duration",
    "_server_max_tokens_per_frame",
}


def decode(
    site: Site,
    vr: upstream.Reader,
    video_config: dict[str, Any] | None,
    video_processor: upstream.PixelProcessor | None,
) -> Prepared:
    config, streaming = video_config or {}, site.patch.sibling("glm_video_stream")
    is_covered = can_stream(vr) and not config.get("_presize_budget")
    if not streaming or not streaming.takes(is_covered, "the decoder or the processor is not covered"):
        return site.original(vr, video_config, video_processor)
    clip = Clip(vr, streaming)
    planned, metadata = site.original(clip.dry_reader(), video_config, video_processor)
    count, height, width, channels = planned.shape
    # Only under `glm_media` do we know that the frames go on to this processor, with these options.
    goes_on = site.patch.sibling("glm_media") and job.current().admitted and config.keys() <= _SAMPLING_KEYS
    final = _final_size(video_processor, count, height, width) if goes_on and video_processor else None

    def transform(frames: list[torch.Tensor]) -> torch.Tensor:
        frame = frames[0][None]
        if (cap := config.get("max_tokens_per_frame")) is not None:
            frame = site.owner._resize_frames_to_max_tokens(frame, cap)
        if final and video_processor:
            frame = resize_to(video_processor, frame.permute(0, 3, 1, 2), final, video_processor.resample)
            return frame.permute(0, 2, 3, 1)
        return frame

    if final is None:
        return clip.fill(allocate(planned.shape, planned.dtype), transform), metadata
    # Planes in memory, so that the processor's own move to channels-first copies nothing.
    return clip.fill(
        allocate((count, channels, *final), planned.dtype).permute(0, 2, 3, 1), transform
    ), metadata


def _final_size(
    processor: upstream.PixelProcessor, count: int, height: int, width: int
) -> tuple[int, int] | None:
    """The size that `processor` will resize to, if it then leaves frames of that size as they are."""
    is_known = f"{type(processor).__module__}:{type(processor).__name__}" in GLM.video_processors
    # The processor takes a height of up to four for the channel axis.
    if not is_known or not processor.do_resize or height <= 4:
        return None
    options = {name: getattr(processor, name) for name in ("size", "resample", "patch_size", "merge_size")}
    options["temporal_patch_size"] = processor.temporal_patch_size
    size = resized_shape(processor, (count, 3, height, width), options)
    return (
        size
        if min(size) * 200 >= max(size) and resized_shape(processor, (count, 3, *size), options) == size
        else None
    )
