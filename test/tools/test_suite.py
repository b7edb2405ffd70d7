"""`tools/test --all` goes on where it stopped, and only on the same tree."""

import contextlib
import io
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import suite
from suites.parts import Part


class TestParts(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        subprocess.run(["git", "init", "-q", self.root], check=True)
        (self.root / ".gitignore").write_text(".passed-parts.json\n*.ran\n")
        self.enterContext(contextlib.chdir(self.root))
        self.enterContext(mock.patch("signal.signal"))

    def run_suite(self, *arguments, failing=()):
        """Returns the exit code, and the parts that ran."""
        parts = [
            Part(
                name,
                [],
                is_rare=name == "b",
                command=("sh", "-c", f"touch {name}.ran; exit {int(name in failing)}"),
            )
            for name in "ab"
        ]
        with (
            mock.patch.object(suite, "all_parts", return_value=parts),
            mock.patch.object(sys, "argv", ["suite", *arguments]),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            code = suite.main()
        ran = sorted(self.root.glob("*.ran"))
        for file in ran:
            file.unlink()
        return code, "".join(file.stem for file in ran)

    def test_all_runs_what_has_not_passed(self):
        self.assertEqual(self.run_suite(), (0, "a"))
        self.assertEqual(self.run_suite("--all", failing="b"), (1, "b"))
        self.assertEqual(self.run_suite("--all"), (0, "b"))
        self.assertEqual(self.run_suite("--all"), (0, ""))
        self.assertEqual(self.run_suite("--part", "a", failing="a"), (1, "a"))
        self.assertEqual(self.run_suite("--all"), (0, "a"))

    def test_a_change_to_the_tree_starts_again(self):
        self.run_suite("--all")
        (self.root / "new.py").touch()
        self.assertEqual(self.run_suite("--all"), (0, "ab"))

    def test_another_sglang_starts_again(self):
        self.run_suite("--all")
        with mock.patch.dict("os.environ", SGLANG_VERSION="9.9"):
            self.assertEqual(self.run_suite("--all"), (0, "ab"))
