"""Cuts the decoding of a request's new media into stretches, after each of which the scheduler gets more."""

import math
from collections.abc import Sequence

from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.types import PlannedItem
from sglang_vl_fastpath.processor.workers.pools import usable_cores

FEWEST_TOKENS = 768  # a shorter prefill is mostly overhead
FEWEST_NEW_TOKENS = 2 * FEWEST_TOKENS  # of media that is worth cutting
_MOST_STRETCHES = 8  # each early request copies all pixels so far


def tokens_a_stretch(planned: Sequence[PlannedItem]) -> int:
    return max(sum(item.plan.num_tokens for item in planned) // _MOST_STRETCHES, FEWEST_TOKENS)


def waves(planned: Sequence[PlannedItem], tokens: int) -> list[list[PlannedItem]]:
    """Returns the groups of items that are prepared together, in their order.

    A wave has an item for each core, so that the decoding as a whole takes no longer.
    """
    found: list[list[PlannedItem]] = []
    for item in planned:
        wave = found[-1] if found else []
        is_full = len(wave) >= usable_cores() and sum(other.plan.num_tokens for other in wave) >= tokens
        if not wave or is_full or wave[0].plan.kind != item.plan.kind:
            found.append([item])
        else:
            wave.append(item)
    return found


def of_video(plan: Plan, tokens: int) -> list[Plan]:
    """Returns the plans of a video's stretches. A short video has one."""
    steps = plan.grid[0]
    ranks = upstream.load(upstream.Context).get_parallel().tp_size  # they may share a stretch's steps
    length = ranks * math.ceil(tokens / (plan.num_tokens / steps) / ranks)
    if length >= steps:
        return [plan]
    return [plan.of_steps(range(first, min(first + length, steps))) for first in range(0, steps, length)]
