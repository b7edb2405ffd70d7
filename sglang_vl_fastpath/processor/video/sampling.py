"""Plans a video: which frames the model gets, and at which size.

The family chooses the frames, in `plan_video` of `models/qwen.py` or `models/glm.py`. This file adds what all
families do alike: a range, the options that ask for more frames, an exact size, and the geometry that a
player would show.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.inputs.options import MediaOptions
from sglang_vl_fastpath.processor.models.sizing import FRAMES_A_STEP, resized_as_asked, rounded_within
from sglang_vl_fastpath.processor.plan import Plan, Resize, VideoProbe
from sglang_vl_fastpath.processor.types import MediaRequest
from sglang_vl_fastpath.processor.validation.grids import check_plan

_PlanByFamily = Callable[[VideoProbe, MediaOptions], Plan]


def plan_video(ctx: RequestContext, request: MediaRequest, probe: VideoProbe) -> Plan:
    config = ctx.configs["video"]
    options, server_fixes = ctx.family.with_server_limits(config, request.options)
    if probe.origin != "file":  # for frames, `fps` is the rate that they have, and not one to sample at
        options = options.model_copy(update={"fps": None})
    elif options.video_metadata:
        raise ValueError(f"video_metadata is for a list of frames, and video {request.index} is a file.")

    def by_family(own_probe: VideoProbe, own_options: MediaOptions) -> Plan:
        return ctx.family.plan_video(config, own_probe, own_options, request.sent)

    # 1. Sample the range as if it were the whole clip.
    in_range = _frames_in_range(request, probe)
    if len(in_range) < probe.num_frames:
        probe = replace(probe, num_frames=len(in_range), timestamps=tuple(map(probe.timestamp_of, in_range)))
    if options.takes_every_frame and probe.origin == "file":
        plan = _with_every_frame(by_family, probe, options)
    else:
        plan = _with_min_frames(by_family, probe, options)
    plan = replace(plan, frame_indices=tuple(in_range.start + index for index in plan.frame_indices))
    if probe.shown_at:
        plan = replace(plan, timestamps=tuple(probe.shown_at[index] for index in plan.frame_indices))

    # 2. Settle the size. The checkpoint's least size gives way to the request.
    if exact_hw := _exact_hw(ctx, request.options, probe, len(plan.frame_indices)):
        plan = _with_pre_resize(plan, exact_hw)
    if exact_hw or request.options.keeps_its_size or (request.options.has_bounds and plan.pre_resize):
        plan = replace(plan, processor_config=plan.processor_config.without_floor)
    if probe.stored_hw:  # pixels that are not square go from their stored size to the final one at once
        plan = replace(_with_pre_resize(plan, plan.size_hw), source_hw=probe.stored_hw)

    check_plan(request, plan)
    return replace(
        plan,
        flip_axis=probe.flip_axis,
        shown_hw=probe.shown_hw or probe.size_hw,
        fixes=plan.fixes | server_fixes,
    )


def _frames_in_range(request: MediaRequest, probe: VideoProbe) -> range:
    """Returns the frames from `video_start` to `video_end`. As in qwen-vl-utils, both ends are included."""
    options = request.options
    every_frame = range(probe.num_frames)
    if not options.has_range:
        return every_frame
    start = options.video_start or 0
    end = math.inf if options.video_end is None else options.video_end
    if times := probe.timestamps or probe.shown_at:
        length = times[-1] + 1 / probe.fps
        found = every_frame[bisect_left(times, start) : bisect_right(times, end)]
    else:
        length = probe.duration
        first = math.ceil(min(start, length) * probe.fps)
        last = math.floor(min(max(end, 0), length) * probe.fps)
        found = every_frame[first : last + 1]
    if len(found) < min(FRAMES_A_STEP, probe.num_frames):
        raise ValueError(
            f"video_start and video_end leave {len(found)} frame(s) of video {request.index}, "
            f"which is {round(length, 2)} seconds long. A range needs {FRAMES_A_STEP}."
        )
    return found


def _exact_hw(ctx: RequestContext, options: MediaOptions, probe: VideoProbe, count: int) -> SizeHW | None:
    """Returns the one size that the request asks for, within the operator's ceilings, or None."""
    if probe.origin == "ready":
        return None
    config = ctx.configs["video"]
    factor = config.processor_config.factor
    ceiling = ctx.family.frame_ceiling(config, count)
    if options.resized_hw:
        return resized_as_asked(options.resized_hw, factor, ceiling)
    if options.keeps_its_size or (probe.is_sized and not options.has_bounds):
        least, most = options.frame_bounds(count if config.processor_config.bounds_count_all_frames else 1)
        most = min(most, options.share_of_total_pixels(count), ceiling)
        return rounded_within(probe.size_hw, factor, min(least, most), most)
    return None


def _with_pre_resize(plan: Plan, size_hw: SizeHW) -> Plan:
    resize = plan.pre_resize._replace(size_hw=size_hw) if plan.pre_resize else Resize(size_hw)
    return replace(plan, pre_resize=resize)


def _with_min_frames(by_family: _PlanByFamily, probe: VideoProbe, options: MediaOptions) -> Plan:
    plan = by_family(probe, options)
    available = probe.num_frames // FRAMES_A_STEP * FRAMES_A_STEP
    if (
        not options.min_frames
        or options.nframes
        or len(plan.frame_indices) >= min(options.min_frames, available)
    ):
        return plan
    nframes = options.min_frames + options.min_frames % FRAMES_A_STEP
    return by_family(probe, options.model_copy(update={"nframes": nframes, "fps": None}))


def _with_every_frame(by_family: _PlanByFamily, probe: VideoProbe, options: MediaOptions) -> Plan:
    """Returns the plan for `do_sample_frames: false`.

    As in transformers, the last frame fills the last step.
    """
    count = probe.num_frames + probe.num_frames % FRAMES_A_STEP
    timestamps = (*probe.timestamps, probe.timestamps[-1])[:count] if probe.timestamps else None
    options = options.model_copy(update={"nframes": count, "fps": None, "max_frames": None})
    plan = by_family(replace(probe, num_frames=count, timestamps=timestamps), options)
    if len(plan.frame_indices) < count:
        raise ValueError(
            f"do_sample_frames is false, and the server takes only {len(plan.frame_indices)} of this video's "
            f"{probe.num_frames} frames."
        )
    indices = tuple(min(index, probe.num_frames - 1) for index in plan.frame_indices)
    return replace(plan, frame_indices=indices, timestamps=tuple(plan.timestamps[index] for index in indices))
