"""A patch at run time: its sites, and what its adapters ask and tell it."""

import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglang_vl_fastpath.patcher import children, source
from sglang_vl_fastpath.patcher.log import logger
from sglang_vl_fastpath.patcher.matching import Mismatch
from sglang_vl_fastpath.patcher.records import Patch, module_of, package_of
from sglang_vl_fastpath.patcher.sites import Site, beneath_ours, is_as_defined, locate

if TYPE_CHECKING:
    from sglang_vl_fastpath.patcher.engine import Engine


class AppliedPatch:
    def __init__(
        self, record: Patch, engine: "Engine", folders: Mapping[str, Any], releases: dict[str, str]
    ) -> None:
        """Check and prepare everything, and change nothing: a patch goes in whole or not at all."""
        self.record = record
        self.releases = releases  # package -> the newest recorded release with the same code
        self.installed = False
        self.calls = 0
        self._engine = engine
        self._reasons: set[str] = set()
        self._taken_over: list[tuple[Any, str, Any]] = []
        self._sites: list[Site] = []
        self.subject: Any = record.subject and pkgutil.resolve_name(record.subject)
        for target in (*record.replaces, *record.takes_over):
            folder = folders[package_of(target)]
            if file := source.module_file(folder, module_of(target)):
                self._prepare(target, folder, file)

    def _prepare(self, target: str, folder: Path, file: Path) -> None:
        importlib.import_module(module_of(target))
        owner, name = locate(target)
        defined = source.summary(folder, target)
        is_at_home = isinstance(owner, type) and owner.__module__ == module_of(target)
        if defined is None and not (is_at_home and hasattr(owner, name)):
            return  # this release has no such function
        value = beneath_ours(owner, name)
        qualified_name = target.partition(":")[2]
        if not (is_as_defined(value, file, qualified_name, defined.decorators) if defined else value is None):
            raise Mismatch(
                f"someone else has already patched {qualified_name}. "
                "Import sglang_vl_fastpath before that code runs"
            )
        if target in self.record.replaces:
            self._sites.append(Site(self, owner, name, pkgutil.resolve_name(self.record.replaces[target])))
        else:
            self._taken_over.append((owner, name, value))

    def install(self) -> None:
        for site in self._sites:
            site.install()
        self.installed = True

    def remove(self) -> None:
        self.installed = False
        for site in reversed(self._sites):
            site.remove()

    def ready(self) -> bool:
        """Whether the fast path may run, or would bypass a hook that someone has added since."""
        for owner, name, value in self._taken_over:
            if vars(owner).get(name) is not value and beneath_ours(owner, name) is not value:
                self.step_aside(f"someone else has hooked {owner.__name__}.{name}")
                return False
        return True

    @property
    def is_named(self) -> bool:
        """Whether the operator asked for it with `+`."""
        return self._engine.is_named(self.record.name)

    @property
    def is_inherited(self) -> bool:
        """Whether the setting came from the process that started this one, as for its other children."""
        return children.inherited == self._engine.setting

    def sibling(self, name: str) -> "AppliedPatch | None":
        """Another patch, if it is in force."""
        return self._engine.in_force(name)

    def ran(self) -> None:
        if not self.calls:
            logger.info("using %s", self.record.name)
        self.calls += 1

    def step_aside(self, reason: str) -> None:
        """Say, once for each reason, that stock's code serves a call."""
        if reason not in self._reasons and len(self._reasons) < 32:
            self._reasons.add(reason)
            logger.info("%s leaves a call to stock's code: %s", self.record.name, reason)

    def warn(self, reason: str) -> None:
        """Say that stock's code serves every call, although the patch is in place."""
        if reason not in self._reasons:
            self._reasons.add(reason)
            logger.warning("%s is not used: %s.", self.record.name, reason)
