"""The catalogue of patches. Adapters are named, not imported, so that reading it loads no torch."""

from sglang_vl_fastpath.patches.frontend.records import MEDIA_PATCHES
from sglang_vl_fastpath.patches.positions.records import INDEX_PATCHES
from sglang_vl_fastpath.patches.scheduler.records import SCHEDULER_PATCHES
from sglang_vl_fastpath.patches.towers.records import TOWER_PATCHES

PATCHES = (*INDEX_PATCHES, *TOWER_PATCHES, *MEDIA_PATCHES, *SCHEDULER_PATCHES)
