"""Plans a video: which frames the model gets, and at which size.

The family chooses the frames, in `plan_video` of `models/qwen.py` or `models/glm.py`. This file adds what all
families do alike: the options that ask for more frames, and the geometry that a player would show.
"""

from collections.abc import Callable
from dataclasses import replace

from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.inputs.options import MediaOptions
from sglang_vl_fastpath.processor.models.sizing import FRAMES_A_STEP
from sglang_vl_fastpath.processor.plan import Plan, Resize, VideoProbe
from sglang_vl_fastpath.processor.types import MediaRequest
from sglang_vl_fastpath.processor.validation.grids import check_plan

_PlanByFamily = Callable[[VideoProbe, MediaOptions], Plan]


def plan_video(ctx: RequestContext, request: MediaRequest, probe: VideoProbe) -> Plan:
    config = ctx.configs["video"]
    options, server_fixes = ctx.family.with_server_limits(config, request.options)
    if probe.origin != "file":  # for frames, `fps` is the rate that they have, and not one to sample at
        options = options.model_copy(update={"fps": None})

    def by_family(own_probe: VideoProbe, own_options: MediaOptions) -> Plan:
        return ctx.family.plan_video(config, own_probe, own_options, request.sent)

    if options.takes_every_frame and probe.origin == "file":
        plan = _with_every_frame(by_family, probe, options)
    else:
        plan = _with_min_frames(by_family, probe, options)
    if (
        probe.stored_hw
    ):  # frames whose pixels are not square go from their stored size to the final one at once
        resize = Resize(plan.size_hw, plan.pre_resize.filter) if plan.pre_resize else Resize(plan.size_hw)
        plan = replace(plan, source_hw=probe.stored_hw, pre_resize=resize)
    check_plan(request, plan)
    return replace(plan, flip_axis=probe.flip_axis, fixes=plan.fixes | server_fixes)


def _with_min_frames(by_family: _PlanByFamily, probe: VideoProbe, options: MediaOptions) -> Plan:
    plan = by_family(probe, options)
    available = probe.num_frames // FRAMES_A_STEP * FRAMES_A_STEP
    if not options.min_frames or len(plan.frame_indices) >= min(options.min_frames, available):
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
