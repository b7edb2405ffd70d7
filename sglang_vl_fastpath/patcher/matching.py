"""Decides by content whether a patch was written for the code at hand."""

import ast
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from sglang_vl_fastpath.patcher import interfaces, source
from sglang_vl_fastpath.patcher.records import Patch, Trait, package_of

Folders = Mapping[str, Path | None]  # of each package


class Release(TypedDict):
    patches: list[str]  # those that apply to it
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
    for package in dict.fromkeys(map(package_of, patch.hook.digested)):
        _match_package(patch, package, folders[package], _releases_for(patch, recorded[package]))
    found = [problem for protocol in patch.hook.reads for problem in interfaces.problems(protocol, folders)]
    if found:
        host = package_of(patch.module)
        advice = _advice(host, _releases_for(patch, recorded[host]) or recorded[host])
        raise Mismatch(f"{', '.join(found)}. {advice}")
    return {name: _holds(trait, folders) for name, trait in patch.hook.traits.items()}


def _holds(trait: Trait, folders: Folders) -> bool:
    folder = folders[package_of(trait.target)]
    code = folder and source.definition(folder, trait.target)
    return bool(code and trait.word in ast.unparse(code)) != trait.is_an_absence


def _releases_for(patch: Patch, releases: dict[str, Release]) -> dict[str, Release]:
    return {label: release for label, release in releases.items() if patch.name in release["patches"]}


def _match_package(patch: Patch, package: str, folder: Path | None, releases: dict[str, Release]) -> None:
    if folder is None:
        raise Mismatch(f"{package} is not installed")
    if not releases:
        raise Mismatch(f"it is recorded for no release of {package}")
    found = {t: source.digest(folder, t) for t in patch.hook.digested if package_of(t) == package}
    differing = {
        label: [t for t in found if known["digests"].get(t, "") != found[t]]
        for label, known in reversed(releases.items())
    }
    if not all(differing.values()):
        return
    closest = min(differing, key=lambda label: len(differing[label]))
    changes = [t.partition(":")[2] + (" differs" if found[t] else " is missing") for t in differing[closest]]
    raise Mismatch(f"compared with {package} {closest}, {', '.join(changes)}. {_advice(package, releases)}")


def _advice(package: str, releases: dict[str, Release]) -> str:
    return f"Upgrade sglang-vl-fastpath, or install {package} {' or '.join(releases)}"
