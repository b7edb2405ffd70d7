"""Finds a release's source: in a folder, or in its wheel."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from sglang_vl_fastpath import catalog
from sglang_vl_fastpath.patcher import matching

DIGESTS = Path(catalog.__file__).with_name("digests.json")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sglang-vl-fastpath" / "releases"


class Tree(NamedTuple):
    version: str
    folder: Path


Trees = dict[str, Tree]  # by package


def folders_of(trees: Trees) -> dict[str, Path]:
    return {package: tree.folder for package, tree in trees.items()}


def fetch(package: str, version: str) -> Tree:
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
    return Tree(version, home / package)


def locate(name: str, label: str | None) -> Trees:
    """SGLang, and the transformers that it pins."""
    if re.fullmatch(r"\d+\.\d+[\w.]*", name) and not Path(name).exists():
        sglang = fetch("sglang", name)
    else:
        candidates = [Path(name).resolve() / part for part in ("", "sglang", "python/sglang")]
        folder = next((path for path in candidates if (path / "srt").is_dir()), None)
        if folder is None:
            sys.exit(f"{name} is neither a version nor an SGLang source tree")
        sglang = Tree(label or name, folder)
    beside = sglang.folder.parent
    metadata = "".join(f.read_text() for p in ("sglang-*/METADATA", "pyproject.toml") for f in beside.glob(p))
    pin = re.search(r"(?<![\w-])transformers ?==([\w.]+)", metadata)
    version = pin[1] if pin else list(matching.load(DIGESTS)["transformers"])[-1]
    if (beside / f"transformers-{version}.dist-info").exists():
        return {"sglang": sglang, "transformers": Tree(version, beside / "transformers")}
    return {"sglang": sglang, "transformers": fetch("transformers", version)}
