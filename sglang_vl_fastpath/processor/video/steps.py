"""Makes an item of each time step of a list of frames.

A list that returns, or that grows, then finds its earlier steps in the media cache, the prefix cache and the
embedding cache. The prompt and its positions stay those of one video.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sglang_vl_fastpath.processor.cache import keys
from sglang_vl_fastpath.processor.context import IdentityScheme, RequestContext
from sglang_vl_fastpath.processor.inputs.digests import key_of
from sglang_vl_fastpath.processor.prompt import Spans
from sglang_vl_fastpath.processor.types import ItemMetadata, LoadedMedia, PlannedItem, PreparedItem
from sglang_vl_fastpath.processor.video import decode, frames
from sglang_vl_fastpath.processor.video.probe import VideoHandle


class SteppedList(NamedTuple):
    whole: PlannedItem[VideoHandle]
    steps: list[PlannedItem[VideoHandle]]  # they share the handle of `whole`

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(step.key for step in self.steps)

    def metadata(self, known: Mapping[str, ItemMetadata]) -> ItemMetadata:
        """Returns what is known of the whole video, from its plan and from its steps."""
        steps = [known[key] for key in self.keys]
        whole = self.whole.metadata((len(steps), *steps[0].grid[1:]), steps[0].byte_table)
        return replace(whole, fixes=whole.fixes.union(*(step.fixes for step in steps)))


def is_wanted(ctx: RequestContext, media: LoadedMedia) -> bool:
    """Returns whether the item is a list that is to be split, and counts it."""
    if not (frames.is_frame_list(media.request) and "frame_steps" in ctx.switches):
        return False
    if ctx.identity_scheme is not IdentityScheme.PER_ITEM:
        return False
    reason = ctx.state.why_steps_stay_together
    if getattr(ctx.request, "mm_routing_labels", None):
        reason = "mm_routing_labels needs one item for each video"
    if reason:
        ctx.switches.count_fallback("frame_steps", reason)
        return False
    return ctx.switches.use("frame_steps")


def plan_steps(ctx: RequestContext, whole: PlannedItem[VideoHandle]) -> SteppedList:
    """Returns the list with a key for each step, from its frames' bytes. Runs in a loader's thread."""
    listed = whole.handle.frames
    # Steps that are cached leave the rest to be prepared without them.
    may_be_cached = ctx.cache is not None and decode.can_be_cut(ctx, whole.handle, whole.plan)
    shaping = keys.of_frames(ctx, whole.plan)
    steps = []
    for number in range(math.ceil(len(whole.plan.frame_indices) / whole.plan.frames_a_step)):
        plan = whole.plan.of_steps([number])
        digest = None
        if may_be_cached and isinstance(listed, frames.ListedFrames):
            digest = listed.digest_of(plan.frame_indices)
        media = replace(whole.media, digest=digest)
        steps.append(PlannedItem(media, key_of(digest, shaping), plan, whole.handle, digest is not None))
    return SteppedList(whole, steps)


def merge(wanted: Sequence[PlannedItem], lists: Sequence[SteppedList]) -> list[tuple[PlannedItem, list]]:
    """Returns, for each list that has steps among the `wanted`, one video of just those, and the steps."""
    wanted_ids = set(map(id, wanted))
    merged = []
    for stepped in lists:
        numbers = [number for number, step in enumerate(stepped.steps) if id(step) in wanted_ids]
        whole = stepped.whole
        if numbers:
            plan = whole.plan if len(numbers) == len(stepped.steps) else whole.plan.of_steps(numbers)
            merged.append((replace(whole, plan=plan), [stepped.steps[number] for number in numbers]))
    return merged


def split(video: PreparedItem, steps: Sequence[PlannedItem]) -> list[PreparedItem]:
    """Returns the steps of a video that `merge` has formed. Their times stay with the whole list.

    Each is copied, since a view that is pickled takes the whole video with it.
    """
    [metadata] = video.contents
    one_step = replace(metadata, grid=(1, *metadata.grid[1:]), timestamps=(), cost=metadata.cost / len(steps))
    return [
        PreparedItem(feature.clone() if feature.is_cpu else feature, (replace(one_step, key=step.key),))
        for step, feature in zip(steps, video.feature.chunk(len(steps)), strict=True)
    ]


def spans_by_step(spans: Spans, count: int) -> list[Spans]:
    """Returns the spans of each of `count` equal parts of an item."""
    if count == 1:
        return [spans]
    if len(spans) == count:
        return [[span] for span in spans]
    [(first, last)] = spans  # on Qwen2-VL and Qwen2.5-VL a video is one run of pad tokens
    length = (last + 1 - first) // count
    return [[(start, start + length - 1)] for start in range(first, last + 1, length)]
