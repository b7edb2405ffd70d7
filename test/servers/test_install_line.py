"""The documented way to install leaves a user's packages alone, where a plain `pip install .` would not."""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
import zipfile
from pathlib import Path

from support import run_python

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
LINE = re.search(r"&& (pip install .*)", DOCKERFILE)[1]


def wheel(folder, name, version, requires=""):
    """Of a distribution without any code."""
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(file := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return file


class TestInstallLine(unittest.TestCase):
    def pip(self, *arguments):
        done = run_python(
            "-m", "pip", *arguments, python=self.folder / "venv/bin/python", cwd=self.folder / "image"
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_with_an_nccl_that_torchs_pin_disagrees_with(self):
        self.assertIn(LINE, (ROOT / "README.md").read_text())
        self.folder = folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        (folder / "image").mkdir()
        for name in " ".join(re.findall(r"COPY (.*) \S+", DOCKERFILE)).split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / "image" / name)
        wheel(folder, "nvidia_nccl_cu13", "99.1")
        own = [wheel(folder, name, "99.2") for name in ("nvidia_nccl_cu13", "numba", "numpy")]
        self.pip(
            "install",
            "--no-deps",
            *own,
            wheel(folder, "torch", "2.10", "Requires-Dist: nvidia-nccl-cu13==99.1\n"),
        )
        before = set(self.pip("list", "--format=freeze").split())

        self.assertRegex(
            self.pip("install", "--dry-run", "--find-links", folder, "."), "Would install.*cu13-99.1"
        )
        self.pip(*shlex.split(LINE)[1:], "--find-links", folder)
        after = set(self.pip("list", "--format=freeze").split())
        self.assertLessEqual(before, after)
        self.assertEqual(
            {line.partition("=")[0] for line in after - before},
            {"sglang-vl-fastpath", "wrapt", "cachetools", "imagecodecs", "av"},
        )
