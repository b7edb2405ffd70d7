"""Measures sglang_vl_fastpath against stock SGLang on this machine. See docs/benchmarks.md."""

import argparse
import importlib.util
import os
import re
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["SGLANG_VL_FASTPATH"] = "off"  # each side sets its own

try:
    import torch

    from bench import folder, ops, report, sides, workloads
    from bench.results import Results
    from sglang_vl_fastpath.testing.families import FAMILIES
    from sglang_vl_fastpath.testing.parts import checkpoint
    from sglang_vl_fastpath.testing.server import generated_model_env, generated_model_flags
except ModuleNotFoundError as missing:
    sys.exit(f"{missing}. docs/benchmarks.md says what to install.")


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
    from matplotlib.backend_bases import FigureCanvasBase

    if (Path(text).suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
        raise argparse.ArgumentTypeError(f"a chart cannot be saved as {text}. Use .png, .svg or .pdf")
    return output_file(text)


def parse_arguments() -> argparse.Namespace:
    outputs = argparse.ArgumentParser(add_help=False)
    outputs.add_argument(
        "--json", type=output_file, metavar="FILE", help="write the results with every sample"
    )
    outputs.add_argument("--markdown", type=output_file, metavar="FILE", help="write the tables as Markdown")
    outputs.add_argument("--chart", type=chart_file, metavar="FILE", help="draw the gains, as .png or .svg")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    one = commands.add_parser("ops", parents=[outputs], help="each op beside stock and its peers")
    one.add_argument(
        "--only", nargs="+", choices=ops.OPS, default=list(ops.OPS), metavar="OP", help=", ".join(ops.OPS)
    )
    one.add_argument("--match", default="", metavar="TEXT", help="only the cases whose name holds this text")
    one.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if torch sees a GPU")
    one.add_argument("--rounds", type=at_least(2), default=9)

    two = commands.add_parser(
        "serve", parents=[outputs], allow_abbrev=False, help="real servers; other flags go to SGLang"
    )
    model = two.add_mutually_exclusive_group()
    model.add_argument("--family", nargs="+", choices=FAMILIES, default=["qwen3_vl"], help="generated models")
    model.add_argument("--model-path", "--model", help="your own model")
    two.add_argument(
        "--workload", nargs="+", choices=workloads.GENERATED, help="default: all, or only --folder"
    )
    two.add_argument("--folder", type=Path, help="send each image and video in this folder")
    two.add_argument("--setting", default="on", help="of the second server; off compares stock with stock")
    two.add_argument(
        "--baseline", default="off", metavar="SETTING", help="of the first server, such as on,-media_cache"
    )
    for side in ("first", "second"):
        two.add_argument(
            f"--{side}-flags",
            default="",
            metavar="'[NAME=VALUE] FLAGS'",
            help=f"variables and SGLang's flags for the {side} server alone. Write it with =",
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
    two.add_argument("--rounds", type=at_least(2), default=5)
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

    args, flags = parser.parse_known_args()
    args.sglang_flags = [flag for flag in flags if flag != "--"]
    if flags and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    own = f"{args.first_flags} {args.second_flags}".split() if args.command == "serve" else []
    names = {word.partition("=")[0] for word in (*flags, *own)}
    if names & {"--host", "--port", "--log-level"}:
        parser.error("the benchmark chooses the host and the ports, and reads the log at its usual level")
    if "SGLANG_VL_FASTPATH" in names:
        parser.error("give SGLANG_VL_FASTPATH with --baseline and --setting")
    if args.command == "ops":
        if args.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or SGLang would put its towers on the GPU
        args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
        if args.device == "cuda" and not torch.cuda.is_available():
            parser.error("torch sees no CUDA device")
    return args


def serve(args: argparse.Namespace, results: Results) -> None:
    if importlib.util.find_spec("sglang") is None:
        raise ValueError("serve needs SGLang, which is not installed")
    from bench.serve import Comparison

    chosen, skipped = folder.from_folder(args.folder) if args.folder else ([], [])
    results.notes += skipped
    print(*skipped, sep="\n", end="\n" * bool(skipped), file=sys.stderr)
    names = args.workload or (() if args.folder else workloads.GENERATED)
    chosen += [
        workloads.generated(name, args.seed, args.concurrency, args.scale, args.request_rate)
        for name in names
    ]
    compared = sides.choose(args.baseline, args.setting, chosen, args.first_flags, args.second_flags)
    compared = compared[:2] if args.two_sides else compared
    together = not args.model_path if args.together is None else args.together
    repeats = any(workload.repeats_media for workload in chosen)
    room, room_env = sides.room_for_chats(args.scale, args.concurrency) if repeats else ([], {})
    flags = [] if args.model_path else [*generated_model_flags(), *room]
    flags += [*sides.frame_limit(chosen, args.scale), *args.sglang_flags]
    if repeats and args.scale > 1:
        results.notes.append(f"The workloads that send media again are at {args.scale} times their size.")
    if not args.model_path:
        results.notes.append(
            "The model is small and random, so host work weighs far more than with a real one. "
            "Its embedding cache is scaled down to hold as many tokens as the real model's."
        )
    keep = partial(results.save, args.json) if args.json else lambda: None  # in case this process is killed
    for name in [args.model_path] if args.model_path else args.family:
        model = args.model_path or str(checkpoint(name))
        env = {} if args.model_path else generated_model_env(name) | room_env
        comparison = Comparison(
            name, model, flags, compared, chosen, args.rounds, args.concurrency, together, env, keep
        )
        comparison.run(results)


def publish(args: argparse.Namespace, results: Results) -> None:
    print(report.render(results))
    if args.json:
        results.save(args.json)
    if args.markdown:
        args.markdown.write_text(report.render(results, markdown=True))
    if args.chart:
        report.chart(results, args.chart)


def main() -> int:
    args = parse_arguments()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwinding stops the servers
        signal.signal(stop, signal.default_int_handler)
    results = Results.start(args.command, vars(args))
    try:
        if args.command == "report":
            results = Results.joined([Results.load(file) for file in args.files])
            results.rows = [row for row in results.rows if re.search(args.match, f"{row.case}: {row.metric}")]
        elif args.command == "ops":
            ops.run(results, args.only, torch.device(args.device), args.rounds, args.match, args.json)
        else:
            serve(args, results)
        if not results.rows:
            raise ValueError("nothing was measured" + "".join(f"\n{note}" for note in results.notes))
    except (KeyboardInterrupt, AssertionError, OSError, RuntimeError, ValueError, re.error) as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        if results.rows:
            results.notes.append("The run stopped early, so these results are incomplete.")
            publish(args, results)
        print(
            "interrupted" if interrupted else f"error: {error}",
            *getattr(error, "__notes__", ()),
            sep="\n",
            file=sys.stderr,
        )
        return 130 if interrupted else 1
    publish(args, results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
