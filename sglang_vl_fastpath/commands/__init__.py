"""`sglang-vl-fastpath status` and `sglang-vl-fastpath verify`."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import sglang_vl_fastpath
from sglang_vl_fastpath.commands import status
from sglang_vl_fastpath.patcher.settings import VARIABLE


def _verify() -> int:
    if importlib.util.find_spec("sglang") is None:
        print("Nothing could be checked: SGLang is not installed.", file=sys.stderr)
        return 2
    from sglang_vl_fastpath.testing.environment import sglang_environment

    # In a process of its own, since the libraries that decode video are found at start-up.
    with tempfile.TemporaryDirectory(prefix="fastpath-") as folder:
        command = [sys.executable, "-m", "sglang_vl_fastpath.commands.verify", os.environ.get(VARIABLE, "")]
        return subprocess.run(command, env=sglang_environment(Path(folder)) | {VARIABLE: "off"}).returncode


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("sglang-vl-fastpath", epilog=f"Both commands follow {VARIABLE}.")
    parser.add_argument("--version", action="version", version=sglang_vl_fastpath.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    shown = commands.add_parser("status", help="say which patches apply to the installed SGLang")
    shown.add_argument("--json", action="store_true")
    commands.add_parser("verify", help="run each patch against the installed stock code, on this machine")
    args = parser.parse_args(argv)
    return status.show(args.json) if args.command == "status" else _verify()
