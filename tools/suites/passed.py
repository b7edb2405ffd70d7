"""Remembers which parts have passed on the tree as it is now, so that `--all` goes on where it stopped."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

_FILE = ".passed-parts.json"


class PassedParts:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tree = _digest_of_tree(root)
        self._names: set[str] = set()
        if (root / _FILE).exists():
            self._names = set(json.loads((root / _FILE).read_text()).get(self._tree, ()))

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def add(self, name: str) -> None:
        """Notes a pass, unless a file has changed since this run began."""
        if _digest_of_tree(self._root) == self._tree:
            self._names.add(name)
            self._save()

    def discard(self, name: str) -> None:
        self._names.discard(name)
        self._save()

    def _save(self) -> None:
        (self._root / _FILE).write_text(json.dumps({self._tree: sorted(self._names)}))


def _digest_of_tree(root: Path) -> str:
    """Returns a digest of every file that git tracks or would track, and of the SGLang that is chosen."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    digest = hashlib.sha256(os.environ.get("SGLANG_VERSION", "").encode())
    for name in sorted(subprocess.check_output(command, cwd=root, text=True).split("\0")):
        if (root / name).is_file():
            digest.update(name.encode() + hashlib.sha256((root / name).read_bytes()).digest())
    return digest.hexdigest()
