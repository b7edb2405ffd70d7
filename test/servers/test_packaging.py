"""The wheel and a git install, outside the checkout."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from sglang_vl_fastpath.commands.bench.workloads import chat
from support import run_python
from support.servers import ServerTestCase, ask_all, right_answers_for, server_for
from support.verify import EVERYTHING, assert_every_patch_is_checked

ROOT = Path(__file__).parents[2]
FAMILY = "qwen3_vl"


def call(*command):
    subprocess.run(list(map(str, command)), check=True)


def uv(*arguments):
    call(sys.executable, "-m", "uv", "--quiet", *arguments)


def files(folder):
    return {path for path in folder.rglob("*") if path.suffix != ".pyc" and path.name != "__pycache__"}


class TestPackaging(ServerTestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.venv = self.folder / "venv"
        self.python = self.venv / "bin/python"
        uv("venv", "--python", sys.executable, self.venv)
        self.site = next(self.venv.glob("lib/*/site-packages"))
        # SGLang and torch come from this environment. Its .pth files, and so the checkout, are not read.
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def wheel(self):
        uv("build", "--wheel", "--out-dir", self.folder, ROOT)
        return next(self.folder.glob("*.whl"))

    def git_url(self):
        """Of the working tree, whether or not it is committed."""
        copy = self.folder / "repository"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--no-gpg-sign"]):
            call(*git, *command)
        return f"git+{copy.as_uri()}"

    def read_only_python(self):
        """Root ignores permissions, so it gives up that power first."""
        call("chmod", "-R", "a-w", self.site)
        drop = (
            ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
            if os.geteuid() == 0
            else []
        )
        python = [*drop, str(self.python)]
        attempt = subprocess.run(
            [*python, "-c", f"open({str(self.site / 'x')!r}, 'w')"], capture_output=True, text=True
        )
        self.assertIn("PermissionError", attempt.stderr)
        return python

    def installed(self):
        package = [
            path
            for path in files(self.venv)
            if path.is_file() and "fastpath" in str(path.relative_to(self.venv))
        ]
        records = ("RECORD", "direct_url.json", "uv_cache.json", "uv_build.json")  # of where it came from
        return {path: path.read_bytes() for path in package if path.name not in records}

    def check_bench(self, python, server):
        (file := self.folder / "requests.jsonl").write_text(json.dumps({"messages": chat("hello")}))
        flags = ["--replay", file, "--first-url", server.url, "--second-url", server.url, "--rounds", "2"]
        command = [*python, self.venv / "bin/sglang-vl-fastpath", "bench", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])
        self.assertRegex(done.stdout, r"replay +TTFT median(?s:.*)8 of 8(?s:.*)has no metrics")

    @pytest.mark.rare
    def test_installs_serves_verifies_and_uninstalls(self):
        before = files(self.venv)
        uv("pip", "install", "--no-deps", "--python", self.python, self.git_url())
        from_git = self.installed()
        uv("pip", "uninstall", "--python", self.python, "sglang-vl-fastpath")
        self.assertEqual(files(self.venv) - {self.venv / ".lock"}, before - {self.venv / ".lock"})
        uv("pip", "install", "--no-deps", "--python", self.python, self.wheel())
        self.assertEqual(self.installed(), from_git)  # so all that follows holds for both
        self.assertTrue((self.site / "sglang_vl_fastpath/py.typed").exists())
        self.assertTrue(list(self.site.glob("sglang_vl_fastpath-*.dist-info/licenses/LICENSE")))
        self.enterContext(contextlib.chdir(self.folder))
        where = run_python("-c", "import sglang_vl_fastpath as p; print(p.__file__)", python=self.python)
        self.assertTrue(where.stdout.startswith(str(self.site)), where)

        python = self.read_only_python()
        server = server_for(FAMILY, "on", command=[*python, "-m", "sglang.launch_server"])
        self.addCleanup(server.stop)
        server.start()
        env = os.environ | {"SGLANG_VL_FASTPATH": EVERYTHING}
        verify = subprocess.run(
            [*python, self.venv / "bin/sglang-vl-fastpath", "verify"], env=env, capture_output=True, text=True
        )
        assert_every_patch_is_checked(self, verify)
        self.assert_agree(ask_all(server.wait(600), FAMILY), right_answers_for(FAMILY), "on")
        self.assert_used(server, FAMILY, "on")
        self.check_bench(python, server)
        server.stop()

        call("chmod", "-R", "u+w", self.site)
        uv("pip", "uninstall", "--python", self.python, "sglang-vl-fastpath")
        self.assertEqual(files(self.venv) - {self.venv / ".lock"}, before - {self.venv / ".lock"})
