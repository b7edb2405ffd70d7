"""Compares an SGLang release with the code that the patches were written for, without importing it.

    python tools/check_release.py 1.0.2              # what changed, with diffs
    python tools/check_release.py path/to/sglang     # the same for a source tree
    python tools/check_release.py 1.0.2 --record
    python tools/check_release.py 1.0.1 0.5.23 --table
    python tools/check_release.py 0.5.22 0.5.23 1.0.1 --replay

Exits with 1 if a patch would be skipped.
"""

import argparse
import ast
import difflib
import json
import os
import sys
from itertools import pairwise
from pathlib import Path

os.environ["SGLANG_VL_FASTPATH"] = "off"

from doc_tables import table_of
from releases import options, recording
from releases.trees import DIGESTS, Trees, fetch, folders_of, locate
from sglang_vl_fastpath.catalog import PATCHES, RECORDS
from sglang_vl_fastpath.patcher import interfaces, matching, source
from sglang_vl_fastpath.patcher.records import Patch, package_of

TARGETS = list(dict.fromkeys(target for patch in RECORDS for target in patch.hook.digested))


def with_dependents(reasons: dict[str, str]) -> dict[str, str]:
    for patch in RECORDS:
        if lack := patch.lack(reasons):
            reasons.setdefault(patch.name, lack)
    return reasons


def skipped(trees: Trees) -> dict[str, str]:
    """The patches that would be skipped, each with the reason."""
    recorded, reasons = matching.load(DIGESTS), {}
    for patch in RECORDS:
        try:
            matching.match(patch, folders_of(trees), recorded)
        except matching.Mismatch as mismatch:
            reasons[patch.name] = str(mismatch).partition(". Upgrade")[0]
    return with_dependents(reasons)


def report(trees: Trees, against: str | None) -> None:
    for package, known in matching.load(DIGESTS).items():
        new, last = trees[package], list(known)[-1]
        for target in (target for target in TARGETS if package_of(target) == package):
            if source.digest(new.folder, target) == known[last]["digests"].get(target):
                continue
            old = locate(against, last)[package] if against else fetch(package, last)
            users = ", ".join(patch.name for patch in RECORDS if target in patch.hook.digested)
            print(f"\nchanged: {target}\nused by: {users}")
            lines = [_lines(tree.folder, target) for tree in (old, new)]
            print(*difflib.unified_diff(lines[0], lines[1], last, new.version, lineterm=""), sep="\n")


def _lines(folder: Path, target: str) -> list[str]:
    node = source.definition(folder, target)
    return ast.unparse(node).splitlines() if node else []


def table(columns: list[Trees]) -> str:
    reasons = [skipped(trees) for trees in columns]
    rows = [
        [f"`{patch.name}`", *("" if patch.name in lost else "yes" for lost in reasons)] for patch in PATCHES
    ]
    return table_of(["Patch", *(trees["sglang"].version for trees in columns)], rows)


def is_lost(patch: Patch, old: Trees, new: Trees) -> bool:
    """Whether a digest differs, or a Protocol that fitted no longer does. Probes are not run."""

    def fits(protocol: str, trees: Trees) -> bool:
        return not interfaces.problems(protocol, folders_of(trees))

    def digest(target: str, trees: Trees) -> str | None:
        return source.digest(trees[package_of(target)].folder, target)

    return any(digest(target, old) != digest(target, new) for target in patch.hook.digested) or any(
        fits(protocol, old) and not fits(protocol, new) for protocol in patch.hook.reads
    )


def replay(releases: list[Trees], names: list[str]) -> None:
    total = 0
    for old, new in pairwise(releases):
        lost = with_dependents({patch.name: "" for patch in RECORDS if is_lost(patch, old, new)})
        counted = [patch.name for patch in PATCHES if patch.name in names and patch.name in lost]
        total += len(counted)
        print(f"{old['sglang'].version} to {new['sglang'].version}: {len(counted)}", *counted)
    print(
        f"{len(releases) - 1} upgrades would have switched off {total} patches in all, of {len(PATCHES)} each"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("releases", nargs="+", metavar="VERSION_OR_TREE")
    parser.add_argument("--record", action="store_true", help="store the digests, so that the patches apply")
    names = [patch.name for patch in RECORDS]
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="PATCH", help="record or replay just these"
    )
    parser.add_argument(
        "--absent", nargs="+", default=[], metavar="TARGET", help="that the release does without"
    )
    parser.add_argument("--version", help="the name under which to record a source tree")
    parser.add_argument("--against", metavar="TREE", help="the last supported release, to save its download")
    parser.add_argument("--table", action="store_true", help="print which patches apply, as Markdown")
    parser.add_argument(
        "--replay", action="store_true", help="count the patches that each upgrade would lose"
    )
    args = parser.parse_args()
    if args.record and not args.version and any(Path(name).exists() for name in args.releases):
        parser.error("--record needs --version for a source tree")
    return args


def main() -> int:
    args = parse_arguments()
    found = [locate(name, args.version) for name in args.releases]
    if args.table or args.replay:
        print(table(found)) if args.table else replay(found, args.only)
        return 0
    failures = 0
    for trees in found:
        if args.record:
            chosen = [patch for patch in RECORDS if patch.name in args.only]
            try:
                recorded = recording.add(matching.load(DIGESTS), trees, chosen, args.absent)
            except recording.Refused as refusal:
                sys.exit(f"not recorded: {refusal}")
            DIGESTS.write_text(json.dumps(recorded, indent=1) + "\n")
            options.record(trees["sglang"])
        else:
            report(trees, args.against)
            if unknown := options.unknown(trees["sglang"]):
                print("\nnew flags and options, which our processor may have to follow:", *unknown)
        reasons = skipped(trees)
        applying = sum(patch.name not in reasons for patch in PATCHES)
        print(f"\nSGLang {trees['sglang'].version}: {applying} of {len(PATCHES)} patches apply")
        for name, reason in reasons.items():
            print(f"  {name}: {reason}")
        failures += len(reasons)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
