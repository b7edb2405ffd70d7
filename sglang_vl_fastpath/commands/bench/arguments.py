"""The command line of `bench`."""

import argparse
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from sglang_vl_fastpath.commands.bench import ops, workloads
from sglang_vl_fastpath.testing.families import FAMILIES

_FOR_A_BOOT = (
    "model_path",
    "family",
    "setting",
    "baseline",
    "first_flags",
    "second_flags",
    "together",
    "pin_cores",
)


def at_least(smallest: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < smallest:
            raise argparse.ArgumentTypeError(f"must be at least {smallest}")
        return int(text)

    return number


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def output_file(text: str) -> Path:
    """Checked now, and not after the run."""
    file = Path(text)
    if file.is_dir():
        raise argparse.ArgumentTypeError(f"{file} is a folder, and a file's name is needed")
    if not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {file.parent}")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{file} cannot be written to")
    return file


def chart_file(text: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a chart needs matplotlib, which is not installed")
    from matplotlib.backend_bases import FigureCanvasBase

    if (Path(text).suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
        raise argparse.ArgumentTypeError(f"a chart cannot be saved as {text}. Use .png, .svg or .pdf")
    return output_file(text)


def refuse_reserved_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    if {word.partition("=")[0] for word in words} & {"--host", "--port", "--log-level"}:
        parser.error("this command chooses the host and the ports, and reads the log at its usual level")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    outputs = argparse.ArgumentParser(add_help=False)
    outputs.add_argument(
        "--json", type=output_file, metavar="FILE", help="write the results with every sample"
    )
    outputs.add_argument("--markdown", type=output_file, metavar="FILE", help="write the tables as Markdown")
    outputs.add_argument("--chart", type=chart_file, metavar="FILE", help="draw the gains, as .png or .svg")
    outputs.add_argument(
        "--all-rows", action="store_true", help="show every metric, and not just the main ones"
    )
    parser = argparse.ArgumentParser(
        "sglang-vl-fastpath bench", description="Measures the package against stock SGLang."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    one = commands.add_parser("ops", parents=[outputs], help="each op beside stock and its peers")
    one.add_argument(
        "--only",
        nargs="+",
        choices=ops.OPS,
        metavar="OP",
        help=f"{', '.join(ops.OPS)}. On a CPU, these run only if named: {', '.join(ops.SLOW_ON_A_CPU)}",
    )
    one.add_argument("--match", default="", metavar="TEXT", help="only the cases whose name holds this text")
    one.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if torch sees a GPU")
    one.add_argument("--rounds", type=at_least(2), help="default: 9, and down to 3 for a slow case")

    two = commands.add_parser(
        "serve",
        parents=[outputs],
        allow_abbrev=False,
        help="real servers (the default); other flags go to SGLang",
    )
    model = two.add_mutually_exclusive_group()
    model.add_argument("--family", nargs="+", choices=FAMILIES, default=["qwen3_vl"], help="generated models")
    model.add_argument("--model-path", "--model", help="your own model")
    two.add_argument(
        "--workload",
        nargs="+",
        choices=workloads.GENERATED,
        help="default: all but new_video, or only your own",
    )
    two.add_argument("--folder", type=Path, help="send each image and video in this folder")
    two.add_argument("--replay", type=Path, metavar="JSONL", help="send these chat requests in order")
    two.add_argument("--setting", default="on", help="of the second server; off compares stock with stock")
    two.add_argument(
        "--baseline", default="off", metavar="SETTING", help="of the first server, such as on,-media_cache"
    )
    for side in ("first", "second"):
        two.add_argument(
            f"--{side}-url", metavar="URL", help=f"of a running {side} server. It is never flushed"
        )
        two.add_argument(
            f"--{side}-flags",
            default="",
            metavar="'[NAME=VALUE] FLAGS'",
            help=f"variables and SGLang's flags for the {side} server alone. Write it with =",
        )
    two.add_argument(
        "--keep-caches",
        action="store_true",
        help="make the rounds warm, by sending no new cache_salt for each",
    )
    two.add_argument("--request-rate", type=positive, default=1, help="a second, in steady_images")
    two.add_argument(
        "--scale",
        type=at_least(1),
        default=1,
        help=f"makes {', '.join(workloads.REPEATED)} this many times larger",
    )
    two.add_argument(
        "--two-sides",
        action="store_true",
        help="leave out the third server, which has SGLang's own media cache",
    )
    two.add_argument(
        "--pin-cores",
        action="store_true",
        help="give the HTTP process one core and the scheduler another, so that neither slows the other",
    )
    two.add_argument("--rounds", type=at_least(1), default=5)
    two.add_argument("--concurrency", type=at_least(1), default=1)
    two.add_argument("--seed", type=at_least(0), default=0)
    two.add_argument(
        "--together",
        action=argparse.BooleanOptionalAction,
        help="keep all servers up, or boot each in turn (default: together for a generated model)",
    )

    three = commands.add_parser("report", parents=[outputs], help="show stored results again")
    three.add_argument("--match", default="", metavar="REGEX", help="only rows whose 'case: metric' matches")
    three.add_argument("files", nargs="+", type=Path, metavar="FILE", help="several are shown as one")

    has_no_command = argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help")
    args, flags = parser.parse_known_args(["serve", *argv] if has_no_command else argv)
    args.sglang_flags = [flag for flag in flags if flag != "--"]
    if flags and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    own = f"{args.first_flags} {args.second_flags}".split() if args.command == "serve" else []
    refuse_reserved_flags(parser, [*flags, *own])
    if any(word.partition("=")[0] == "SGLANG_VL_FASTPATH" for word in (*flags, *own)):
        parser.error("give SGLANG_VL_FASTPATH with --baseline and --setting")
    if args.command == "serve" and (args.first_url or args.second_url or args.keep_caches):
        if not (args.first_url and args.second_url):
            parser.error("to compare running servers, give both --first-url and --second-url")
        unused = [
            f"--{name.replace('_', '-')}" for name in _FOR_A_BOOT if vars(args)[name] != two.get_default(name)
        ]
        if unused or flags:
            parser.error(
                f"no server is booted with --first-url, so {[*unused, *flags][0]} would have no effect"
            )
    if args.command == "serve" and args.pin_cores and len(os.sched_getaffinity(0)) < 2:
        parser.error("--pin-cores needs two cores")
    if args.command == "ops":
        if args.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or SGLang would put its towers on the GPU
        args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
        if args.device == "cuda" and not torch.cuda.is_available():
            parser.error("torch sees no CUDA device")
        left_out = ops.SLOW_ON_A_CPU if args.device == "cpu" else ()
        args.only = args.only or [name for name in ops.OPS if name not in left_out]
    return args
