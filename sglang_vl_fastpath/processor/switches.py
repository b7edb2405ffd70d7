"""The patches that are in force for one request."""

from collections.abc import Iterable, Mapping
from typing import Self

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.processor.fixes import FIX_PATCHES

_OF_A_FAMILY = ("media", "checks", "video_stream", "pixels")  # each is named after its family's prefix
_SHARED = (
    "media_cache",
    "byte_pixels",
    "early_hash",
    "grid_limit",
    "chat_prefix",
    "embedding_cache",
    "png_decoder",
)
FIXES = frozenset(fix.name for fix in FIX_PATCHES)


class Switches:
    """A family's patches go by their name without its prefix, such as `pixels`."""

    def __init__(self, patches: Mapping[str, AppliedPatch]) -> None:
        self.patches = patches
        self.fixes = FIXES.intersection(patches)

    @classmethod
    def around(cls, processor: AppliedPatch | None) -> Self:
        """Those that run in a family's `_processor` patch."""
        if processor is None:
            return cls({})
        prefix = processor.record.name.partition("_")[0]
        names = {name: f"{prefix}_{name}" for name in _OF_A_FAMILY} | {one: one for one in (*_SHARED, *FIXES)}
        own = {short: name for short, name in names.items() if processor.is_needed_by(name)}
        return cls({short: patch for short, name in own.items() if (patch := processor.sibling(name))})

    def without(self, *names: str) -> Self:
        return type(self)({name: patch for name, patch in self.patches.items() if name not in names})

    def __contains__(self, name: str) -> bool:
        return name in self.patches

    def runs(self, name: str) -> bool:
        """Whether the patch is on, in which case this counts as its call."""
        self.count([name])
        return name in self

    def count(self, names: Iterable[str]) -> None:
        for name in filter(self.__contains__, names):
            self.patches[name].ran()

    def step_aside(self, name: str, reason: str) -> None:
        if name in self:
            self.patches[name].step_aside(reason)
