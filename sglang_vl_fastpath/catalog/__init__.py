"""All the patches, gathered from the three folders, and what a process reports about them."""

from sglang_vl_fastpath.processor.hooks.fixes import CARRIERS, FIX_PATCHES
from sglang_vl_fastpath.processor.hooks.patches import POSITION_PATCHES, PROCESSOR_PATCHES
from sglang_vl_fastpath.scheduler.records import SCHEDULER_PATCHES
from sglang_vl_fastpath.towers.records import CU_SEQLENS, TOWER_PATCHES

RECORDS = (
    CU_SEQLENS,
    *POSITION_PATCHES,
    *TOWER_PATCHES,
    *PROCESSOR_PATCHES,
    *SCHEDULER_PATCHES,
    *FIX_PATCHES,
    *CARRIERS,
)
PATCHES = tuple(patch for patch in RECORDS if not patch.is_internal)  # those that a user knows
