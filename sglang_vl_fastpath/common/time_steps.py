"""Whether a tower encodes each time step of a video by itself, so that a video may be cut between steps."""

from sglang_vl_fastpath.common.families import TowerFamily
from sglang_vl_fastpath.patcher.applied import AppliedPatch


def why_they_stay_together(patch: AppliedPatch, family: TowerFamily) -> str | None:
    """Returns None if this family's videos can be cut. `patch` must use the family's `_steps` patch."""
    steps = patch.sibling(f"{family.name}_steps")
    if steps is None:
        return f"the code of {family.tower_class} is not one that it knows"
    return next((why for trait, why in steps.record.hook.idle_with.items() if steps.traits[trait]), None)
