"""Decides by content whether a patch was written for the code at hand."""

import json
from collections.abc import Mapping
from pathlib import Path

from sglang_vl_fastpath.patcher import source
from sglang_vl_fastpath.patcher.records import Patch, package_of

# package -> release -> target -> digest, which is None where the release lacks the target
Recorded = dict[str, dict[str, dict[str, str | None]]]


class Mismatch(Exception):
    """Why a patch cannot be applied, and what to do about it."""


def load(file: str | Path) -> Recorded:
    return json.loads(Path(file).read_text())


def match(patch: Patch, folders: Mapping[str, Path | None], recorded: Recorded) -> dict[str, str]:
    """For each package that `patch` touches, the newest recorded release with the same code.

    All targets in a package must match one release together: a mixture has never been tested.
    """
    return {
        package: _match_package(patch, package, folders[package], recorded[package])
        for package in dict.fromkeys(map(package_of, patch.targets))
    }


def _match_package(
    patch: Patch, package: str, folder: Path | None, releases: dict[str, dict[str, str | None]]
) -> str:
    if folder is None:
        raise Mismatch(f"{package} is not installed")
    found = {t: source.digest(folder, t) for t in patch.targets if package_of(t) == package}
    differing = {
        release: [target for target, digest in found.items() if known.get(target, "") != digest]
        for release, known in reversed(releases.items())
    }
    closest = min(differing, key=lambda release: len(differing[release]))
    if not differing[closest]:
        return closest
    changes = [t.partition(":")[2] + (" differs" if found[t] else " is missing") for t in differing[closest]]
    raise Mismatch(
        f"compared with {package} {closest}, {', '.join(changes)}. "
        f"Upgrade sglang-vl-fastpath, or install {package} {' or '.join(releases)}"
    )
