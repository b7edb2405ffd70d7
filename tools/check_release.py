"""Compares an SGLang release with the code that the patches were written for, without importing it.

    python tools/check_release.py 1.0.2              # what changed, with diffs
    python tools/check_release.py path/to/sglang     # the same for a source tree
    python tools/check_release.py 1.0.2 --record     # store its digests
    python tools/check_release.py 1.0.1 0.5.23 --table

Exits with 1 if a patch would be skipped.
"""

import argparse
import ast
import difflib
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

os.environ["SGLANG_VL_FASTPATH"] = "off"

from sglang_vl_fastpath import patches
from sglang_vl_fastpath.patcher import matching, source
from sglang_vl_fastpath.patcher.records import Patch, package_of

DIGESTS = Path(patches.__file__).with_name("digests.json")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sglang-vl-fastpath" / "releases"
TARGETS = list(dict.fromkeys(target for patch in patches.PATCHES for target in patch.targets))


class Release(NamedTuple):
    version: str
    folder: Path


def fetch(package: str, version: str) -> Release:
    """The Python files and the metadata of a release's wheel, downloaded once."""
    home = CACHE / f"{package}-{version}"
    if not (home / "complete").exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*download, "--dest", str(home), f"{package}=={version}"]).returncode:
            sys.exit(f"cannot download a wheel of {package} {version}")
        wheel = next(home.glob("*.whl"))
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(home, [n for n in archive.namelist() if n.endswith((".py", "/METADATA"))])
        wheel.unlink()
        (home / "complete").touch()
    return Release(version, home / package)


def locate(name: str, label: str | None) -> dict[str, Release]:
    """SGLang, and the transformers that it pins."""
    if re.fullmatch(r"\d+\.\d+[\w.]*", name) and not Path(name).exists():
        sglang = fetch("sglang", name)
    else:
        candidates = [Path(name).resolve() / part for part in ("", "sglang", "python/sglang")]
        folder = next((path for path in candidates if (path / "srt").is_dir()), None)
        if folder is None:
            sys.exit(f"{name} is neither a version nor an SGLang source tree")
        sglang = Release(label or name, folder)
    beside = sglang.folder.parent
    metadata = "".join(f.read_text() for p in ("sglang-*/METADATA", "pyproject.toml") for f in beside.glob(p))
    pin = re.search(r"(?<![\w-])transformers ?==([\w.]+)", metadata)
    version = pin[1] if pin else list(matching.load(DIGESTS)["transformers"])[-1]
    if (beside / f"transformers-{version}.dist-info").exists():
        return {"sglang": sglang, "transformers": Release(version, beside / "transformers")}
    return {"sglang": sglang, "transformers": fetch("transformers", version)}


def skipped(releases: dict[str, Release]) -> dict[str, str]:
    """The patches that would be skipped, each with the reason."""
    folders = {package: release.folder for package, release in releases.items()}
    recorded, reasons = matching.load(DIGESTS), {}
    for patch in patches.PATCHES:
        try:
            matching.match(patch, folders, recorded)
        except matching.Mismatch as mismatch:
            reasons[patch.name] = str(mismatch).partition(". Upgrade")[0]
        if patch.needs in reasons:
            reasons.setdefault(patch.name, f"needs {patch.needs}")
    return reasons


def report(releases: dict[str, Release], against: str | None) -> None:
    for package, known in matching.load(DIGESTS).items():
        new, last = releases[package], list(known)[-1]
        for target in (target for target in TARGETS if package_of(target) == package):
            if source.digest(new.folder, target) == known[last].get(target):
                continue
            old = locate(against, last)[package] if against else fetch(package, last)
            users = ", ".join(patch.name for patch in patches.PATCHES if target in patch.targets)
            print(f"\nchanged: {target}\nused by: {users}")
            for line in difflib.unified_diff(
                _lines(old, target), _lines(new, target), last, new.version, lineterm=""
            ):
                print(line)


def _lines(release: Release, target: str) -> list[str]:
    node = source.definition(release.folder, target)
    return ast.unparse(node).splitlines() if node else []


def record(releases: dict[str, Release], chosen: list[Patch]) -> None:
    targets = [target for target in TARGETS if any(target in patch.targets for patch in chosen)]
    recorded = matching.load(DIGESTS)
    for package, release in releases.items():
        known = recorded.setdefault(package, {})
        if digests := {t: source.digest(release.folder, t) for t in targets if package_of(t) == package}:
            known[release.version] = (
                digests if chosen == list(patches.PATCHES) else known.get(release.version, {}) | digests
            )
        recorded[package] = dict(
            sorted(known.items(), key=lambda item: [*map(int, re.findall(r"\d+", item[0]))])
        )
    if lost := [patch.name for patch in chosen if _has_nothing_to_patch(patch, releases)]:
        sys.exit(
            f"not recorded: the targets of {', '.join(lost)} are gone. Point the catalogue at their new home."
        )
    DIGESTS.write_text(json.dumps(recorded, indent=1) + "\n")


def _has_nothing_to_patch(patch: Patch, releases: dict[str, Release]) -> bool:
    main = patch.replaces or patch.takes_over
    return bool(main) and not any(source.digest(releases[package_of(t)].folder, t) for t in main)


def table(columns: list[dict[str, Release]]) -> str:
    reasons = [skipped(releases) for releases in columns]
    rows = [["Patch", *(releases["sglang"].version for releases in columns)], ["---"] * (len(columns) + 1)]
    rows += [[f"`{p.name}`", *("" if p.name in some else "yes" for some in reasons)] for p in patches.PATCHES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("releases", nargs="+", metavar="VERSION_OR_TREE")
    parser.add_argument("--record", action="store_true", help="store the digests, so that the patches apply")
    names = [patch.name for patch in patches.PATCHES]
    parser.add_argument("--only", nargs="+", choices=names, metavar="PATCH", help="record just these patches")
    parser.add_argument("--version", help="the name under which to record a source tree")
    parser.add_argument("--against", metavar="TREE", help="the last supported release, to save its download")
    parser.add_argument("--table", action="store_true", help="print which patches apply, as Markdown")
    args = parser.parse_args()
    if args.record and not args.version and any(Path(name).exists() for name in args.releases):
        parser.error("--record needs --version for a source tree")

    found = [locate(name, args.version) for name in args.releases]
    if args.table:
        print(table(found))
        return 0
    failures = 0
    for releases in found:
        if args.record:
            record(releases, [p for p in patches.PATCHES if not args.only or p.name in args.only])
        else:
            report(releases, args.against)
        reasons = skipped(releases)
        count = len(patches.PATCHES)
        print(f"\nSGLang {releases['sglang'].version}: {count - len(reasons)} of {count} patches apply")
        for name, reason in reasons.items():
            print(f"  {name}: {reason}")
        failures += len(reasons)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
