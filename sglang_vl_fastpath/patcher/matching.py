"""Decides by content whether a patch was written for the code at hand."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from sglang_vl_fastpath.patcher import interfaces, source
from sglang_vl_fastpath.patcher.records import Patch, guarding, package_of

Folders = Mapping[str, Path | None]  # of each package


class Release(TypedDict):
    patches: list[str]  # those that apply to it
    traits: dict[str, bool]
    digests: dict[str, str | None]  # None where it lacks the target


Recorded = dict[str, dict[str, Release]]  # by package, then by a label that only messages use


class Mismatch(Exception):
    """Why a patch cannot be applied, and what to do about it."""


def load(file: str | Path) -> Recorded:
    return json.loads(Path(file).read_text())


def match(patch: Patch, folders: Folders, recorded: Recorded) -> dict[str, bool]:
    """The traits of the code at hand that `patch` asks for.

    All its digests in a package must be those of one release: a mixture has never been tested.
    """
    host = package_of(patch.module)
    traits: dict[str, bool] = {}
    for package in dict.fromkeys(map(package_of, patch.digested)):
        releases = _releases_for(patch, recorded[package])
        alike = [
            releases[label]["traits"] for label in _match_package(patch, package, folders[package], releases)
        ]
        for name in patch.traits if package == host else ():
            answers = {found[name] for found in alike if name in found}  # a new trait is recorded one by one
            if len(answers) != 1:
                raise Mismatch(f"releases with this code differ in {name}. Please report this")
            traits[name] = answers.pop()
    gated = [protocol for name, protocols in patch.traits.items() if traits[name] for protocol in protocols]
    found = [
        problem for protocol in (*patch.reads, *gated) for problem in interfaces.problems(protocol, folders)
    ]
    if found:
        raise Mismatch(
            f"{', '.join(found)}. {_advice(host, _releases_for(patch, recorded[host]) or recorded[host])}"
        )
    return traits


def _releases_for(patch: Patch, releases: dict[str, Release]) -> dict[str, Release]:
    return {label: release for label, release in releases.items() if patch.name in release["patches"]}


def _match_package(
    patch: Patch, package: str, folder: Path | None, releases: dict[str, Release]
) -> list[str]:
    if folder is None:
        raise Mismatch(f"{package} is not installed")
    if not releases:
        raise Mismatch(f"it is recorded for no release of {package}")
    found = {t: source.digest(folder, t) for t in patch.digested if package_of(t) == package}
    differing = {
        label: [
            t
            for t in guarding(patch, known["traits"])
            if t in found and known["digests"].get(t, "") != found[t]
        ]
        for label, known in reversed(releases.items())
    }
    if alike := [label for label, targets in differing.items() if not targets]:
        return alike
    closest = min(differing, key=lambda label: len(differing[label]))
    changes = [t.partition(":")[2] + (" differs" if found[t] else " is missing") for t in differing[closest]]
    raise Mismatch(f"compared with {package} {closest}, {', '.join(changes)}. {_advice(package, releases)}")


def _advice(package: str, releases: dict[str, Release]) -> str:
    return f"Upgrade sglang-vl-fastpath, or install {package} {' or '.join(releases)}"
