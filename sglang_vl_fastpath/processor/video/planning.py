"""A video's plan: its family's own, with what every family does alike."""

from dataclasses import replace

from sglang_vl_fastpath.processor.family import Family
from sglang_vl_fastpath.processor.limits import Limits
from sglang_vl_fastpath.processor.plan import STEP, Plan, Probe, Resize, Rules


def plan(family: Family, rules: Rules, probe: Probe, limits: Limits, given: object) -> Plan:
    if limits.takes_every_frame and probe.origin == "file":
        return _as_stored(_with_every_frame(family, rules, probe, limits, given), probe)
    found = family.plan_video(rules, probe, limits, given)
    if limits.min_frames and len(found.numbers) < min(limits.min_frames, probe.length // STEP * STEP):
        more = limits._replace(nframes=limits.min_frames + limits.min_frames % STEP, fps=None)
        found = family.plan_video(rules, probe, more, given)
    return _as_stored(found, probe)


def _with_every_frame(family: Family, rules: Rules, probe: Probe, limits: Limits, given: object) -> Plan:
    """The last one fills the last time step, as in transformers."""
    length = probe.length + probe.length % STEP
    times = probe.times and (*probe.times, probe.times[-1])[:length]
    limits = limits._replace(nframes=length, fps=None, max_frames=None)
    found = family.plan_video(rules, probe._replace(length=length, times=times), limits, given)
    if len(found.numbers) < length:
        raise ValueError(
            f"do_sample_frames is false, and the server takes only {len(found.numbers)} of this video's "
            f"{probe.length} frames."
        )
    numbers = tuple(min(one, probe.length - 1) for one in found.numbers)
    return replace(found, numbers=numbers, seconds=tuple(found.seconds[one] for one in numbers))


def _as_stored(found: Plan, probe: Probe) -> Plan:
    """Frames whose pixels are not square go from their stored size to the final one at once."""
    if probe.stored:
        first = found.first._replace(size=found.size) if found.first else Resize(found.size)
        found = replace(found, sides=probe.stored, first=first)
    return replace(found, flip=probe.flip)
