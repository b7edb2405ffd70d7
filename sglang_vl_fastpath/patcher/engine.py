"""Applies each selected patch when its module is imported, and keeps track of what happened."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sglang_vl_fastpath.patcher.imports import after_import, folder_of
from sglang_vl_fastpath.patcher.records import Patch, check_dependencies, package_of
from sglang_vl_fastpath.patcher.settings import parse, refusal, switched_off, wants_strict
from sglang_vl_fastpath.telemetry.log import logger

if TYPE_CHECKING:  # loaded with the first patch, since importing the package must be quick
    from sglang_vl_fastpath.patcher.applied import AppliedPatch
    from sglang_vl_fastpath.patcher.installation import Installation
    from sglang_vl_fastpath.patcher.matching import Folders


class Status(NamedTuple):
    name: str
    state: str  # applied, pending (its module is not imported yet), skipped or off
    reason: str
    kind: str
    models: str
    calls: int  # how often the fast path ran in this process


class Engine:
    """`why_exact` gives a reason to hold back the `rounding` patches at this moment, or None."""

    def __init__(self, patches: Sequence[Patch], digests: str, why_exact: Callable[[], str | None]) -> None:
        check_dependencies(patches)
        self._patches = patches
        self._records = {patch.name: patch for patch in patches}
        self._digests = digests
        self._why_exact = why_exact
        self._lock = threading.RLock()
        self.setting = "off"
        self._off = switched_off(self.setting, patches)
        self._applied: dict[str, Installation] = {}
        self._skipped: dict[str, str] = {}
        self._awaited: set[str] = set()

    @property
    def selected(self) -> list[Patch]:
        return [patch for patch in self._patches if patch.name not in self._off]

    def apply(self, setting: str) -> None:
        off = switched_off(setting, self._patches)
        with self._lock:
            self.setting = setting
            unchanged, self._off = off.keys() == self._off.keys(), off
            if unchanged:
                return
            while self._applied:
                self._applied.popitem()[1].remove()
            self._skipped.clear()
            self._skip_unreachable()
        for module in dict.fromkeys(patch.module for patch in self._pending()):
            self._await(module)

    def record(self, name: str) -> Patch:
        return self._records[name]

    def applied(self, name: str) -> "AppliedPatch | None":
        return self._applied[name].patch if name in self._applied else None

    def in_force(self, name: str) -> "AppliedPatch | None":
        patch = self.applied(name)
        if patch and patch.record.kind == "rounding" and (reason := self._why_exact()):
            patch.count_fallback(reason)
            return None
        return patch if patch and not patch.record.lacking(self._skipped) and patch.ready() else None

    def is_named(self, name: str) -> bool:
        return parse(self.setting, list(self._records))[1].get(name, False)

    def status(self, with_internal: bool = False) -> list[Status]:
        lost = self._lost()
        shown = (patch for patch in self._patches if with_internal or not patch.is_internal)
        return [self._status(patch, *self._state(patch, lost)) for patch in shown]

    def forecast(self, with_internal: bool = False) -> list[Status]:
        """Like `status`, but reads the installed source to turn `pending` into `applies` or `skipped`."""
        from sglang_vl_fastpath.patcher.matching import Mismatch

        rows: dict[str, Status] = {}
        lost = self._lost()
        for patch in self._patches:
            state, reason = self._state(patch, lost)
            if state in ("pending", "applied"):
                try:
                    self._match(
                        patch, {name: row.reason for name, row in rows.items() if row.state != "applies"}
                    )
                    state, reason = "applies", ""
                except Mismatch as mismatch:
                    state, reason = "skipped", str(mismatch)
            rows[patch.name] = self._status(patch, state, reason)
        return [row for row in rows.values() if with_internal or not self._records[row.name].is_internal]

    def has_trait(self, patch: Patch, name: str) -> bool:
        """Of the installed source. False if the patch does not match it."""
        from sglang_vl_fastpath.patcher.matching import Mismatch

        try:
            return (applied.traits if (applied := self.applied(patch.name)) else self._match(patch, {})[1])[
                name
            ]
        except Mismatch:
            return False

    def why_stranded(self, patch: Patch, lost: Mapping[str, str]) -> str | None:
        """`lost` has the reason for each patch. A user knows no internal one, and gets its reason instead."""
        names = patch.lacking(lost)
        if names and self._records[names[0]].is_internal:
            return lost[names[0]]
        return f"it {patch.lack(lost)}, which was skipped" if names else None

    def _lost(self) -> dict[str, str]:
        """What a patch needs may be skipped after that patch was applied."""
        lost = self._off | self._skipped
        for patch in self._patches:
            if patch.name not in lost and (reason := self.why_stranded(patch, lost)):
                lost[patch.name] = reason
        return lost

    def _status(self, patch: Patch, state: str, reason: str) -> Status:
        calls = applied.calls if (applied := self.applied(patch.name)) else 0
        return Status(patch.name, state, reason, patch.kind, str(patch.models), calls)

    def _state(self, patch: Patch, lost: Mapping[str, str]) -> tuple[str, str]:
        if patch.name in self._off:
            return "off", self._off[patch.name]
        if patch.name in lost:
            return "skipped", lost[patch.name]
        if patch.kind == "rounding" and (reason := self._why_exact()):
            return "off", reason
        if patch.name in self._applied:
            return "applied", ""
        return "pending", f"waits for {patch.module}"

    def _pending(self) -> list[Patch]:
        return [p for p in self.selected if p.name not in self._applied and p.name not in self._skipped]

    def _skip_unreachable(self) -> None:
        """A module that is gone is never imported, and its patches would wait in silence."""
        by_reason: dict[str, list[Patch]] = {}
        for patch in self.selected:
            package = package_of(patch.module)
            folder = folder_of(package)
            if folder is None:
                by_reason.setdefault(f"{package} is not installed. Install it to use them", []).append(patch)
            elif not _has_module(folder, patch.module):
                reason = f"this {package} has no {patch.module}. Upgrade sglang-vl-fastpath"
                by_reason.setdefault(reason, []).append(patch)
        for reason, patches in by_reason.items():
            self._skip(patches, reason)

    def _skip(self, patches: Sequence[Patch], reason: str) -> None:
        before = self._lost()
        self._skipped.update((patch.name, reason) for patch in patches)
        if any(patch.is_internal for patch in patches):  # a user knows only the patches that it strands
            stranded = [self._records[name] for name in self._lost() if name not in before]
            self._skipped.update((patch.name, reason) for patch in stranded)
            patches = stranded
        if any(patch.hook.is_vital for patch in patches) and wants_strict(self.setting):
            # Not an Exception, which SGLang swallows when a plugin or a model's module raises it.
            raise SystemExit(refusal(self._skipped))
        are_all = len(patches) == len(self.selected) > 1
        names = "every patch" if are_all else ", ".join(p.name for p in patches if not p.is_internal)
        logger.warning("skipped %s: %s.", names or patches[0].name, reason)

    def _await(self, module: str) -> None:
        if module not in self._awaited:
            self._awaited.add(module)
            after_import(module, lambda: self._imported(module))

    def _imported(self, module: str) -> None:
        from sglang_vl_fastpath.patcher import outline

        self._awaited.discard(module)
        waiting = [patch for patch in self._pending() if module == patch.module]
        done = [patch.name for patch in waiting if patch.name not in self._skipped and self._install(patch)]
        outline.tree.cache_clear()
        if done:
            logger.debug("patched %s", ", ".join(done))  # a server sums these up once it knows its model

    def _install(self, patch: Patch) -> bool:
        from sglang_vl_fastpath.patcher.applied import AppliedPatch
        from sglang_vl_fastpath.patcher.installation import Installation
        from sglang_vl_fastpath.patcher.matching import Mismatch

        # Prepared outside the lock: it imports modules, and another thread may be importing them too.
        try:
            folders, traits = self._match(patch, self._lost())
            applied = Installation(AppliedPatch(patch, self, traits), folders)
        except Mismatch as mismatch:
            self._skip([patch], str(mismatch))
            return False
        except Exception as error:  # this runs inside the host's import, which must not break
            self._skip([patch], f"{error!r}. Please report this")
            return False
        with self._lock:
            if patch not in self._pending():
                return False
            applied.install()
            self._applied[patch.name] = applied
        return True

    def _match(self, patch: Patch, lost: Mapping[str, str]) -> "tuple[Folders, dict[str, bool]]":
        """The packages' folders, and the traits that `patch` asks for. Raises Mismatch."""
        from pathlib import Path

        from sglang_vl_fastpath.patcher import matching

        if lack := self.why_stranded(patch, lost):
            raise matching.Mismatch(lack)
        recorded = matching.load(self._digests)
        folders = {name: Path(folder) if (folder := folder_of(name)) else None for name in recorded}
        return folders, matching.match(patch, folders, recorded)


def _has_module(folder: str, module: str) -> bool:
    path = os.path.join(folder, *module.split(".")[1:])
    return os.path.isfile(path + ".py") or os.path.isdir(path)
