"""`sglang-vl-fastpath status`, `verify`, `advise`, `inspect` and `bench`."""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import sglang_vl_fastpath
from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.commands import status
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.patcher.settings import VARIABLE


def _run_with_sglang(
    command: str, *arguments: str, stdout: int | None = None
) -> "subprocess.CompletedProcess[bytes]":
    """In a process of its own, since the libraries that decode video are found at start-up."""
    if importlib.util.find_spec("sglang") is None:
        print("Nothing could be checked: SGLang is not installed.", file=sys.stderr)
        return subprocess.CompletedProcess([], 2)
    from sglang_vl_fastpath.testing.environment import sglang_environment

    with tempfile.TemporaryDirectory(prefix="fastpath-") as folder:
        line = [sys.executable, "-m", f"{__name__}.{command}", os.environ.get(VARIABLE, ""), *arguments]
        return subprocess.run(line, env=sglang_environment(Path(folder)) | {VARIABLE: "off"}, stdout=stdout)


def _module(name: str) -> ModuleType:
    """One that needs more than the package's own dependencies."""
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as missing:
        raise SystemExit(f"{missing}. docs/benchmarks.md says what to install.") from None


def _bench(arguments: Sequence[str]) -> int:
    os.environ[VARIABLE] = "off"  # each side sets its own
    sglang_vl_fastpath.revert()
    return _module("bench.main").main(arguments)


def _inspect(args: argparse.Namespace, flags: Sequence[str]) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # it may run beside a server, whose memory it must not take
    try:
        if args.save:
            os.makedirs(args.save, exist_ok=True)
    except OSError as error:
        print(f"{args.save} cannot be made a folder: {error.strerror}.", file=sys.stderr)
        return 2
    arguments = {name: getattr(args, name) for name in ("paths", "save", "json", "options")}
    return _run_with_sglang("inspect", json.dumps(arguments), *flags).returncode


def _json_object(text: str) -> dict[str, object]:
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"max_pixels": 200704}'""")


def _patch_names(text: str) -> list[str]:
    names, known = [name.strip().lower() for name in text.split(",")], [patch.name for patch in PATCHES]
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"no patch is named {unknown[0]!r}. Choose from {', '.join(known)}")
    return names


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "bench":  # which has a parser of its own
        return _bench(argv[1:])
    parser = argparse.ArgumentParser("sglang-vl-fastpath", epilog=f"All but bench follow {VARIABLE}.")
    parser.add_argument("--version", action="version", version=sglang_vl_fastpath.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    shown = commands.add_parser("status", help="say which patches apply to the installed SGLang")
    shown.add_argument("--json", action="store_true")
    shown.add_argument("--strict", action="store_true", help="exit with 1 if a selected patch is skipped")
    shown.add_argument(
        "--require",
        type=_patch_names,
        action="extend",
        metavar="NAME,...",
        help="exit with 1 unless these patches apply, whatever becomes of the others",
    )
    checked = commands.add_parser("verify", help="run each patch against the stock code, on this machine")
    for command in (shown, checked):
        command.add_argument(
            "--model-path",
            "--model",
            help="only for this model. SGLang's other flags, such as --encoder-only, may follow",
        )
    advise = commands.add_parser(
        "advise",
        help="suggest settings for a running server's traffic, or for this card and a model",
        usage="%(prog)s --url URL | [--measure] --model-path MODEL [SGLang's other flags]",
        allow_abbrev=False,
    )
    advise.add_argument(
        "--measure",
        action="store_true",
        help="also time the model's tower here, under each setting and attention back end (up to 3 minutes)",
    )
    advise.add_argument("--url", help="of a running server with --enable-metrics: what it saves and repeats")
    inspect = commands.add_parser(
        "inspect",
        help="show what the model sees of your files, as stock and under the setting",
        usage="%(prog)s FILE_OR_FOLDER... --model-path MODEL [options] [SGLang's other flags]",
        allow_abbrev=False,
    )
    inspect.add_argument("paths", nargs="+", metavar="FILE_OR_FOLDER")
    inspect.add_argument("--model-path", "--model", required=True, help="its weights are not loaded")
    inspect.add_argument("--save", metavar="FOLDER", help="write a PNG for each file, with both views")
    inspect.add_argument("--json", action="store_true")
    inspect.add_argument(
        "--options", type=_json_object, default={}, metavar="JSON", help="a request's mm_processor_kwargs"
    )
    commands.add_parser("bench", help="compare two servers on your own traffic, or time the ops")
    args, flags = parser.parse_known_args(argv)
    if args.command == "advise":
        if args.url and (flags or args.measure):
            advise.error("--url takes no other flag, since the server tells its own")
        if args.url:
            return _module("savings").main(args.url)
        if not flags:
            advise.error("give --url, or the flags that you start SGLang with, at least --model-path")
        return _run_with_sglang("advise", *["--measure"] * args.measure, *flags).returncode
    if flags and not args.model_path:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    flags = ["--model-path", args.model_path, *flags] if args.model_path else []
    if args.command == "inspect":
        return _inspect(args, flags)
    if args.command == "verify":
        return _run_with_sglang("verify", *flags).returncode
    model = None
    if flags:
        if (done := _run_with_sglang("checkpoint", *flags, stdout=subprocess.PIPE)).returncode:
            return done.returncode
        model = Model(*json.loads(done.stdout.splitlines()[-1]))
    return status.show(args.json, args.strict, args.require, model)
