"""Adds a release to the record, and refuses one that would let a guard pass on the wrong code."""

import re
from collections.abc import Sequence

from releases.trees import Tree, Trees, folders_of
from sglang_vl_fastpath.catalog import RECORDS
from sglang_vl_fastpath.patcher import matching, source
from sglang_vl_fastpath.patcher.matching import Recorded, Release
from sglang_vl_fastpath.patcher.records import Patch, package_of


class Refused(Exception):
    pass


def add(recorded: Recorded, trees: Trees, chosen: Sequence[Patch], absent: Sequence[str]) -> Recorded:
    """`absent` are the targets that the release is known to lack."""
    for package, tree in trees.items():
        known = recorded.setdefault(package, {})
        release = known.get(tree.version) or Release(patches=[], digests={})
        names = {*release["patches"], *(patch.name for patch in chosen)}
        patches = [
            p for p in RECORDS if p.name in names and package in map(package_of, (p.module, *p.hook.digested))
        ]
        lacking = [r["digests"] for r in (release, *list(known.values())[-1:])]
        may_lack = {*absent, *(target for digests in lacking for target in digests if not digests[target])}
        known[tree.version] = Release(
            patches=[patch.name for patch in patches],
            digests=_digests(package, tree, patches, may_lack),
        )
        recorded[package] = dict(
            sorted(known.items(), key=lambda item: [*map(int, re.findall(r"\d+", item[0]))])
        )
    for patch in chosen:
        _check(patch, trees, recorded)
    return recorded


def _digests(package: str, tree: Tree, patches: Sequence[Patch], may_lack: set[str]) -> dict[str, str | None]:
    targets = [target for patch in patches for target in patch.hook.digested if package_of(target) == package]
    digests = {target: source.digest(tree.folder, target) for target in targets}
    if gone := [target for target, digest in digests.items() if not digest and target not in may_lack]:
        raise Refused(
            "these targets are gone. Point their records at their new home, or name them with --absent if "
            "the release does without them:" + "".join(f"\n  {target}" for target in gone)
        )
    return digests


def _check(patch: Patch, trees: Trees, recorded: Recorded) -> None:
    applying = recorded["sglang"][trees["sglang"].version]["patches"]
    if lack := patch.lack(set(patch.dependencies) - set(applying)):
        raise Refused(f"{patch.name} {lack}")
    try:
        matching.match(patch, folders_of(trees), recorded)
    except matching.Mismatch as mismatch:
        raise Refused(
            f"{patch.name}: {str(mismatch).partition('. Upgrade')[0].partition('. Please')[0]}"
        ) from None
