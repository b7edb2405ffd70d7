"""The patches that are in force for one request. `hooks/switching.py` collects them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol, Self


class Switch(Protocol):
    """What the processor tells a patch. The counts go to the log and the metrics."""

    idle: str | None

    @property
    def is_named(self) -> bool: ...
    def count_fast(self) -> None: ...
    def count_attempt(self) -> None: ...
    def count_fallback(self, reason: str | None = None) -> None: ...
    def disable(self, reason: str, *, fatal: bool) -> None: ...


@dataclass(frozen=True)
class Switches:
    """`"early_hash" in switches` says whether that patch is on.

    A family's own patches go by their name without its prefix, so `qwen_pixels` is `pixels`.
    """

    patches: Mapping[str, Switch]
    fixes: frozenset[str]  # the names of the fixes among them
    setting: str  # the value of SGLANG_VL_FASTPATH that chose them

    def __contains__(self, name: str) -> bool:
        return name in self.patches

    def without(self, *names: str) -> Self:
        patches = {name: patch for name, patch in self.patches.items() if name not in names}
        return replace(self, patches=patches, fixes=self.fixes.difference(names))

    def use(self, name: str) -> bool:
        """Returns whether the patch is on, and if so counts a call of it."""
        self.count_fast(name)
        return name in self

    def count_fast(self, *names: str) -> None:
        """Counts a call for each of these patches that is on."""
        for name in names:
            if name in self:
                self.patches[name].count_fast()

    def count_fallback(self, name: str, reason: str | None = None) -> None:
        """Counts a call that the patch, if it is on, leaves to stock's code."""
        if name in self:
            self.patches[name].count_fallback(reason)
