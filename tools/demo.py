"""Sends your photos and videos to stock SGLang and to a patched one, with two questions about each.

Without files, it shows the package's three gains on a generated video. Other flags go to SGLang.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

os.environ["SGLANG_VL_FASTPATH"] = "off"

import aiohttp
import requests

from demos import gains, own_files, servers
from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.commands.bench import client
from sglang_vl_fastpath.commands.bench.arguments import refuse_reserved_flags
from sglang_vl_fastpath.patcher.settings import switched_off
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.server import ServerError


def _setting(text: str) -> str:
    try:
        switched_off(text, PATCHES)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _not_sglangs(words: Sequence[str]) -> list[str]:
    """Only SGLang's own parser knows whether the word after a flag is its value or a file."""
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser("tools/demo", usage=argparse.SUPPRESS))
    return parser.parse_known_args(["--model-path=any", *words])[1]


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    usage = "%(prog)s [FILE_OR_FOLDER ...] [--model-path MODEL | --family NAME] [SGLang's other flags]"
    parser = argparse.ArgumentParser("tools/demo", usage, __doc__, allow_abbrev=False)
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--model-path", "--model", metavar="MODEL", help="your own model, which shows its answers"
    )
    model.add_argument("--family", choices=FAMILIES, default="qwen3_vl", help="of a small random model")
    parser.add_argument("--setting", type=_setting, help="SGLANG_VL_FASTPATH of the patched server")
    args, flags = parser.parse_known_args(argv)
    refuse_reserved_flags(parser, flags)
    if any(word.partition("=")[0].endswith("api-key") for word in flags):
        parser.error("the demo's servers listen on 127.0.0.1 alone, and take no API key")
    has_flags = any(word.startswith("-") for word in flags)
    names = _not_sglangs(flags) if has_flags else list(flags)
    for name in names:
        if name.startswith("-"):
            parser.error(f"neither the demo nor SGLang has the flag {name}")
        flags.remove(name)
    args.paths, args.flags = [Path(name) for name in names], flags
    return args


def run(args: argparse.Namespace) -> int:
    files = own_files.usable(args.paths)
    if args.paths and not files:
        return 1
    setting = args.setting or ("on,strict" if files else "on,-fixes,strict")  # the gains need equal inputs
    with servers.in_turn(servers.make(args.model_path, args.family, setting, args.flags)) as ready:
        if not files:
            gains.show(ready)
        elif not own_files.show(files, ready, with_answers=bool(args.model_path)):
            return 1
    counts = "\n" if files else "Passes and frames are the same on any machine. "
    model = "" if args.model_path else " of a tiny model"
    print(f"{counts}The times are single runs{model}.")
    return 0


def main() -> int:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a name may be any bytes
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwinding stops the servers
        signal.signal(stop, signal.default_int_handler)
    try:
        return run(parse_arguments(sys.argv[1:]))
    except (ServerError, client.Refused, aiohttp.ClientError, requests.RequestException) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
