"""The catalogue of patches. Adapters are named, not imported, so that reading it loads no torch."""

from sglang_vl_fastpath.patches.catalogue import indices, media, towers

PATCHES = (*indices.PATCHES, *towers.PATCHES, *media.PATCHES)
