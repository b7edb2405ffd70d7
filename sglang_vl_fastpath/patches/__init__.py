"""The catalogue of patches. Adapters are named, not imported, so that reading it loads no torch."""

from sglang_vl_fastpath.patches.catalogue.indices import INDEX_PATCHES
from sglang_vl_fastpath.patches.catalogue.media import MEDIA_PATCHES
from sglang_vl_fastpath.patches.catalogue.towers import TOWER_PATCHES
from sglang_vl_fastpath.patches.scheduler.records import SCHEDULER_PATCHES

PATCHES = (*INDEX_PATCHES, *TOWER_PATCHES, *MEDIA_PATCHES, *SCHEDULER_PATCHES)
