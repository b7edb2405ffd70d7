"""`sglang-vl-fastpath status` and `sglang-vl-fastpath verify`."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import sglang_vl_fastpath
from sglang_vl_fastpath.patcher.settings import VARIABLE


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(unknown version)" if importlib.util.find_spec(package) else None


def status(as_json: bool) -> int:
    rows = sglang_vl_fastpath._engine.forecast()
    versions = {"sglang_vl_fastpath": sglang_vl_fastpath.__version__} | {
        package: _version(package) for package in ("sglang", "transformers")
    }
    setting = os.environ.get(VARIABLE) or "on"
    if as_json:
        patches = [{key: value for key, value in row._asdict().items() if key != "calls"} for row in rows]
        print(json.dumps({"versions": versions, "setting": setting, "patches": patches}, indent=1))
        return 0
    print(", ".join(f"{name} {version or 'is not installed'}" for name, version in versions.items()))
    print(f"setting: {setting}\n\n{'patch':22}{'state':9}{'class':10}models")
    for row in rows:
        print(f"{row.name:22}{row.state:9}{row.kind:10}{row.models}")
        if row.reason:
            print(textwrap.indent(textwrap.fill(row.reason, 80), " " * 22))
    return 0


def verify() -> int:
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
    return status(args.json) if args.command == "status" else verify()
