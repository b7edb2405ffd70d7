"""Applies each selected patch when its module is imported, and keeps track of what happened."""

import importlib.util
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang_vl_fastpath.patcher.imports import after_import
from sglang_vl_fastpath.patcher.log import logger
from sglang_vl_fastpath.patcher.records import Patch, package_of
from sglang_vl_fastpath.patcher.settings import parse, switched_off

if TYPE_CHECKING:
    from sglang_vl_fastpath.patcher.applied import AppliedPatch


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
        self._patches = patches
        self._digests = digests
        self._why_exact = why_exact
        self._lock = threading.RLock()
        self.setting = "off"
        self._off = switched_off(self.setting, patches)
        self._applied: dict[str, AppliedPatch] = {}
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
        for module in dict.fromkeys(module for patch in self._pending() for module in patch.modules):
            self._await(module)

    def in_force(self, name: str) -> "AppliedPatch | None":
        patch = self._applied.get(name)
        if patch and patch.record.kind == "rounding" and (reason := self._why_exact()):
            patch.step_aside(reason)
            return None
        return patch if patch and patch.ready() else None

    def is_named(self, name: str) -> bool:
        return parse(self.setting, [patch.name for patch in self._patches])[1].get(name, False)

    def status(self) -> list[Status]:
        return [self._status(patch, *self._state(patch)) for patch in self._patches]

    def forecast(self) -> list[Status]:
        """Like `status`, but reads the installed source to turn `pending` into `applies` or `skipped`."""
        from sglang_vl_fastpath.patcher.matching import Mismatch

        rows: dict[str, Status] = {}
        for patch in self._patches:
            state, reason = self._state(patch)
            if state in ("pending", "applied"):
                try:
                    self._match(patch, patch.needs is None or rows[patch.needs].state == "applies")
                    state, reason = "applies", ""
                except Mismatch as mismatch:
                    state, reason = "skipped", str(mismatch)
            rows[patch.name] = self._status(patch, state, reason)
        return list(rows.values())

    def _status(self, patch: Patch, state: str, reason: str) -> Status:
        calls = self._applied[patch.name].calls if patch.name in self._applied else 0
        return Status(patch.name, state, reason, patch.kind, patch.models, calls)

    def _state(self, patch: Patch) -> tuple[str, str]:
        if patch.name in self._off:
            return "off", self._off[patch.name]
        if patch.name in self._skipped:
            return "skipped", self._skipped[patch.name]
        if patch.kind == "rounding" and (reason := self._why_exact()):
            return "off", reason
        if patch.name in self._applied:
            return "applied", ""
        return "pending", f"waits for {' or '.join(patch.modules)}"

    def _pending(self) -> list[Patch]:
        return [p for p in self.selected if p.name not in self._applied and p.name not in self._skipped]

    def _skip_unreachable(self) -> None:
        """A module that is gone is never imported, and its patches would wait in silence."""
        by_reason: dict[str, list[Patch]] = {}
        for patch in self.selected:
            package = package_of(patch.modules[0])
            folder = _package_folder(package)
            if folder is None:
                by_reason.setdefault(f"{package} is not installed. Install it to use them", []).append(patch)
            elif not any(_has_module(folder, module) for module in patch.modules):
                reason = f"this {package} has no {patch.modules[0]}. Upgrade sglang-vl-fastpath"
                by_reason.setdefault(reason, []).append(patch)
        for reason, patches in by_reason.items():
            self._skip(patches, reason)

    def _skip(self, patches: Sequence[Patch], reason: str) -> None:
        self._skipped.update((patch.name, reason) for patch in patches)
        names = (
            "every patch" if len(patches) == len(self.selected) > 1 else ", ".join(p.name for p in patches)
        )
        logger.warning("skipped %s: %s.", names, reason)

    def _await(self, module: str) -> None:
        if module not in self._awaited:
            self._awaited.add(module)
            after_import(module, lambda: self._imported(module))

    def _imported(self, module: str) -> None:
        from sglang_vl_fastpath.patcher import source

        self._awaited.discard(module)
        done = [patch.name for patch in self._pending() if module in patch.modules and self._install(patch)]
        source.forget_trees()
        if done:
            logger.info("patched %s", ", ".join(done))

    def _install(self, patch: Patch) -> bool:
        from sglang_vl_fastpath.patcher.applied import AppliedPatch
        from sglang_vl_fastpath.patcher.matching import Mismatch

        # Prepared outside the lock: it imports modules, and another thread may be importing them too.
        try:
            applied = AppliedPatch(patch, self, *self._match(patch, patch.needs in (None, *self._applied)))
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

    def _match(self, patch: Patch, has_what_it_needs: bool) -> tuple[dict[str, Any], dict[str, str]]:
        """The folder and the matching release of each package that `patch` touches. Raises Mismatch."""
        from pathlib import Path

        from sglang_vl_fastpath.patcher import matching

        if not has_what_it_needs:
            raise matching.Mismatch(f"it needs {patch.needs}, which was skipped")
        found = {package: _package_folder(package) for package in set(map(package_of, patch.targets))}
        folders = {package: Path(folder) if folder else None for package, folder in found.items()}
        return folders, matching.match(patch, folders, matching.load(self._digests))


def _package_folder(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _has_module(folder: str, module: str) -> bool:
    path = os.path.join(folder, *module.split(".")[1:])
    return os.path.isfile(path + ".py") or os.path.isdir(path)
