"""The patches, in folders by where a request meets them. Each folder lists its own in `records.py`."""

from sglang_vl_fastpath.patches.fixes.records import CHAT_REQUESTS, FIX_PATCHES
from sglang_vl_fastpath.patches.frontend.encoder.records import ENCODER_PATCHES
from sglang_vl_fastpath.patches.frontend.records import FRONTEND_PATCHES
from sglang_vl_fastpath.patches.positions.records import POSITION_PATCHES
from sglang_vl_fastpath.patches.scheduler.records import SCHEDULER_PATCHES
from sglang_vl_fastpath.patches.towers.records import TOWER_PATCHES

RECORDS = (
    *POSITION_PATCHES,
    *TOWER_PATCHES,
    *FRONTEND_PATCHES,
    *SCHEDULER_PATCHES,
    *FIX_PATCHES,
    CHAT_REQUESTS,
    *ENCODER_PATCHES,
)
PATCHES = tuple(patch for patch in RECORDS if not patch.is_internal)  # those that a user knows
