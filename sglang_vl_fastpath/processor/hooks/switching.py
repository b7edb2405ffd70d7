"""Collects the patches that are in force for the processor."""

from sglang_vl_fastpath.common.item_marks import TAKES_BYTES
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.hooks.fixes import FIX_PATCHES
from sglang_vl_fastpath.processor.switches import Switches

FIXES = frozenset(fix.name for fix in FIX_PATCHES)

# The full names of these start with the family's prefix.
_OF_A_FAMILY = ("media", "checks", "video_stream", "pixels")
_SHARED = (
    "media_cache",
    "byte_pixels",
    "early_hash",
    "grid_limit",
    "chat_prefix",
    "embedding_cache",
    "png_decoder",
    "skip_frames",
    "early_prefill",
    "frame_steps",
)


def switches_of(processor_patch: AppliedPatch) -> Switches:
    """Returns the patches that run in a family's `_processor` patch, and that patch itself as `processor`."""
    prefix = processor_patch.record.name.partition("_")[0]
    full_names = {name: f"{prefix}_{name}" for name in _OF_A_FAMILY} | {
        name: name for name in (*_SHARED, *FIXES)
    }
    patches = {"processor": processor_patch}
    for name, full_name in full_names.items():
        if processor_patch.is_needed_by(full_name) and (patch := processor_patch.sibling(full_name)):
            patches[name] = patch
    return Switches(patches, FIXES.intersection(patches), processor_patch.setting)


def switches_for_a_request(built_under: AppliedPatch, may_send_bytes: bool) -> Switches | None:
    """Returns the patches that are in force now for a processor, or None if its own patch is off."""
    processor_patch = built_under.successor()
    if processor_patch is None:
        return None
    switches = switches_of(processor_patch)
    bytes_patch = processor_patch.sibling("byte_pixels") if may_send_bytes else None
    if bytes_patch is None:
        return switches.without("byte_pixels")
    if doubt := _why_schedulers_may_lack_it(bytes_patch, switches):
        bytes_patch.disable(doubt, fatal=False)
        return switches.without("byte_pixels")
    return switches


def may_send_bytes(processor_patch: AppliedPatch) -> bool:
    """Returns whether `byte_pixels` is on, and no scheduler on another node may lack it."""
    patch = processor_patch.sibling("byte_pixels")
    if patch is None:
        return False
    context = upstream.load(upstream.Context)
    has_other_nodes = (
        context.get_parallel().nnodes > 1 or context.get_exec().moe.elastic_ep_backend is not None
    )
    if has_other_nodes and not patch.is_named:
        patch.disable(
            "other nodes may lack it. If every node has it, add +byte_pixels to the setting", fatal=False
        )
        return False
    return True


def _why_schedulers_may_lack_it(patch: AppliedPatch, switches: Switches) -> str | None:
    """Returns None if the schedulers are known to read bytes.

    They say so only after this process has started.
    """
    if "pixels" not in switches:
        return "it needs this family's pixels patch"
    if upstream.load(upstream.Roles).publish_role() == "test":  # SGLang's name for a process with every role
        return None if patch.sibling("embedding") else "this process could not read bytes"
    they_take_bytes = children.notes().get(TAKES_BYTES)
    if they_take_bytes is None and not patch.is_named:
        return "this process did not start the schedulers. If all have it, add +byte_pixels to the setting"
    if they_take_bytes is False:
        return "a scheduler lacks it. See that one's log for the reason"
    return None
