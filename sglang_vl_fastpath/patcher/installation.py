"""Puts all of one patch into loaded code, or none of it."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from sglang_vl_fastpath.patcher import live, outline, source
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.matching import Folders, Mismatch
from sglang_vl_fastpath.patcher.records import module_of, package_of
from sglang_vl_fastpath.patcher.sites import Site


class Installation:
    def __init__(self, patch: AppliedPatch, folders: Folders) -> None:
        """Check and prepare everything, and change nothing. Raises Mismatch."""
        self.patch = patch
        self._sites: list[Site] = []
        record = patch.record
        adapters = {**record.hook.replaces, **record.hook.wraps}
        for target in (*adapters, *record.hook.takes_over, *record.hook.bypasses):
            folder = folders[package_of(target)]
            if record.hook.only_observes:
                self._sites.append(Site(patch, *live.locate(target), pkgutil.resolve_name(adapters[target])))
            elif place := folder and _untouched(folder, outline.resolve(folder, target)):
                if target in adapters:
                    self._sites.append(Site(patch, *place, pkgutil.resolve_name(adapters[target])))
                else:
                    patch.unhooked.append((*place, live.beneath_ours(*place)))
        if record.hook.probe and not pkgutil.resolve_name(record.hook.probe)():
            raise Mismatch("its trial run gave another result than expected. Upgrade sglang-vl-fastpath")

    def install(self) -> None:
        for site in self._sites:
            site.install()
        self.patch.installed = True

    def remove(self) -> None:
        self.patch.installed = False
        for site in reversed(self._sites):
            site.remove()


def _untouched(folder: Path, target: str) -> tuple[Any, str] | None:
    """The owner and the name of `target`, or None if it is one that this release is known to lack."""
    file = outline.module_file(folder, module_of(target))
    if file is None:
        return None
    importlib.import_module(module_of(target))
    owner, name = live.locate(target)
    defined = source.summary(folder, target)
    if defined is None and not (isinstance(owner, type) and hasattr(owner, name)):
        return None
    value, qualified_name = live.beneath_ours(owner, name), target.partition(":")[2]
    if not (
        live.is_as_defined(value, file, qualified_name, defined.decorators) if defined else value is None
    ):
        raise Mismatch(
            f"someone else has already patched {qualified_name}. "
            "Import sglang_vl_fastpath before that code runs"
        )
    return owner, name
