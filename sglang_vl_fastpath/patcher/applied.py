"""A patch at run time: what its adapters ask and tell it."""

import contextlib
import pkgutil
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

from sglang_vl_fastpath.patcher import children, live
from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.telemetry import metrics
from sglang_vl_fastpath.telemetry.log import logger

_MOST_REASONS = 32
_is_counting = True


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Around a trial at the start, whose calls are no user's."""
    global _is_counting
    _is_counting = False
    try:
        yield
    finally:
        _is_counting = True


def is_counting() -> bool:
    return _is_counting


class Registry(Protocol):
    """What a patch needs to know about the others."""

    setting: str

    def record(self, name: str) -> Patch: ...
    def in_force(self, name: str) -> "AppliedPatch | None": ...
    def is_named(self, name: str) -> bool: ...


class AppliedPatch:
    def __init__(self, record: Patch, registry: Registry, traits: dict[str, bool]) -> None:
        self.record = record
        self.traits = traits  # only those that the record declares
        self.subject: Any = record.hook.subject and pkgutil.resolve_name(record.hook.subject)
        self.installed = False
        self.calls = 0
        self.left_to_stock: Counter[str] = Counter()  # calls, by the reason
        self.unused: str | None = None  # why stock's code serves every call, if it does
        self.idle: str | None = None  # the same, where this process is known to have no use for the patch
        self.unhooked: list[tuple[Any, str, Any]] = []  # owner, name and value of the code that it skips
        self._registry = registry

    def ready(self) -> bool:
        """Whether the fast path may run, or would bypass a hook that someone has added since."""
        if reason := self.foreign_hook():
            self.count_fallback(reason)
        return reason is None

    def takes(self, is_supported: bool, why_not: str | None = None) -> bool:
        """Whether the fast path serves this call. Either way the call is counted, once."""
        if not is_supported:
            self.count_fallback(why_not)
        elif self.ready():
            self.count_fast()
            return True
        return False

    def foreign_hook(self) -> str | None:
        for owner, name, value in self.unhooked:
            if vars(owner).get(name) is not value and live.beneath_ours(owner, name) is not value:
                return f"someone else has hooked {owner.__name__}.{name}"
        return None

    @property
    def setting(self) -> str:
        return self._registry.setting

    @property
    def is_named(self) -> bool:
        """Whether the operator asked for it with `+`."""
        return self._registry.is_named(self.record.name)

    @property
    def is_inherited(self) -> bool:
        """Whether the setting came from the process that started this one, as for its other children."""
        return children.inherited == self._registry.setting

    def successor(self) -> "AppliedPatch | None":
        """This patch as it is now in force, for an object that outlives a change of the setting."""
        return self._registry.in_force(self.record.name)

    def is_needed_by(self, name: str) -> bool:
        return self.record.name in self._registry.record(name).dependencies

    def sibling(self, name: str) -> "AppliedPatch | None":
        """Another patch, if it is in force. One of the two records must declare the dependency."""
        if name not in self.record.uses and not self.is_needed_by(name):
            raise KeyError(f"{self.record.name} does not declare that it uses {name}")
        return self._registry.in_force(name)

    def count_fast(self) -> None:
        """Count a call that the patch serves. For a fix, that is a fault which it corrects."""
        if _is_counting:
            self.count_attempt()
            metrics.FAST_CALLS.add(1, self.record.name)
            if self.record.kind == "fix":
                metrics.FAULTS.add(1, self.record.name)

    def count_attempt(self) -> None:
        """Count a call that the patch serves without a gain so far, such as a look-up in a cache."""
        if not self.calls:
            logger.info("using %s", self.record.name)
        self.calls += 1

    def count_fallback(self, reason: str | None = None) -> None:
        """Count a call that stock's code serves. Each reason is logged once, so an ordinary case has none."""
        metrics.STOCK_CALLS.add(_is_counting, self.record.name)
        if reason is None or not _is_counting:
            return
        if reason in self.left_to_stock or len(self.left_to_stock) < _MOST_REASONS:
            self.left_to_stock[reason] += 1
            if self.left_to_stock[reason] == 1 and reason not in (self.unused, self.idle):
                logger.info("%s leaves a call to stock's code: %s", self.record.name, reason)

    def disable(self, reason: str, *, fatal: bool) -> None:
        """Say, once, that stock's code serves every call, although the patch is in place.

        `strict` stops the server for a `fatal` reason. Any other is a documented limit.
        """
        if reason == (self.unused if fatal else self.idle):
            return
        if fatal:
            self.unused = reason
        else:
            self.idle = reason
        metrics.APPLIED.set(0, self.record.name)
        logger.warning("%s is not used: %s.", self.record.name, reason)
