"""Measures sglang_vl_fastpath against stock SGLang. See docs/benchmarks.md."""

import argparse
import importlib.util
import re
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch

from sglang_vl_fastpath.commands.bench import folder, ops, replay, report, sides, workloads
from sglang_vl_fastpath.commands.bench.arguments import parse_arguments
from sglang_vl_fastpath.commands.bench.results import Results
from sglang_vl_fastpath.testing.parts import checkpoint
from sglang_vl_fastpath.testing.server import generated_model_env, generated_model_flags


def serve(args: argparse.Namespace, results: Results) -> None:
    if importlib.util.find_spec("sglang") is None:
        raise ValueError("serve needs SGLang, which is not installed")
    chosen = _workloads(args, results)
    keep = partial(results.save, args.json) if args.json else lambda: None  # in case this process is killed
    (_compare_running if args.first_url else _compare_booted)(args, results, chosen, keep)


def _workloads(args: argparse.Namespace, results: Results) -> list[workloads.Workload]:
    chosen, skipped = folder.from_folder(args.folder) if args.folder else ([], [])
    results.notes += skipped
    print(*skipped, sep="\n", end="\n" * bool(skipped), file=sys.stderr)
    chosen += [replay.from_file(args.replay)] if args.replay else []
    names = args.workload or (() if chosen else workloads.USUAL)
    return chosen + [
        workloads.generated(name, args.seed, args.concurrency, args.scale, args.request_rate)
        for name in names
    ]


def _compare_running(
    args: argparse.Namespace, results: Results, chosen: list[workloads.Workload], keep: Callable[[], None]
) -> None:
    from sglang_vl_fastpath.commands.bench.running import RunningServer
    from sglang_vl_fastpath.commands.bench.serve import Comparison

    running = {
        side: RunningServer(vars(args)[f"{side}_url"], args.keep_caches) for side in ("first", "second")
    }
    results.notes += [f"The {side} server: {server.note}" for side, server in running.items()]
    results.notes.append("The hardware and the packages at the top are those of the client.")
    if args.keep_caches:
        results.notes.append(
            "The rounds were warm: your own requests met what their warm-up had left in the caches."
        )
    compared = [sides.Side(side, setting="") for side in running]
    name = running["first"].model
    Comparison(name, name, [], compared, chosen, args.rounds, args.concurrency, True, {}, keep, running).run(
        results
    )


def _compare_booted(
    args: argparse.Namespace, results: Results, chosen: list[workloads.Workload], keep: Callable[[], None]
) -> None:
    from sglang_vl_fastpath.commands.bench.serve import Comparison

    compared = sides.choose(args.baseline, args.setting, chosen, args.first_flags, args.second_flags)
    compared = compared[:2] if args.two_sides else compared
    together = not args.model_path if args.together is None else args.together
    repeats = any(workload.repeats_media for workload in chosen)
    room, room_env = sides.room_for_chats(args.scale, args.concurrency) if repeats else ([], {})
    flags = [] if args.model_path else [*generated_model_flags(), *room]
    flags += [*sides.video_limits(chosen, args.scale), *args.sglang_flags]
    if repeats and args.scale > 1:
        results.notes.append(f"The workloads that send media again are at {args.scale} times their size.")
    if not args.model_path:
        results.notes.append(
            "The model is small and random, so host work weighs far more than with a real one. "
            "Its embedding cache is scaled down to hold as many tokens as the real model's."
        )
    if args.pin_cores:
        results.notes.append("The HTTP process had one core, and the server's other processes had another.")
    for name in [args.model_path] if args.model_path else args.family:
        model = args.model_path or str(checkpoint(name))
        env = {} if args.model_path else generated_model_env(name) | room_env
        own = compared
        if any(workload.name == "new_video" for workload in chosen) and _is_glm(model):
            own = list(map(sides.for_glms_new_video, compared))
        comparison = Comparison(
            name,
            model,
            flags,
            own,
            chosen,
            args.rounds,
            args.concurrency,
            together,
            env,
            keep,
            pins_cores=args.pin_cores,
        )
        comparison.run(results)


def _is_glm(model: str) -> bool:
    from transformers import PretrainedConfig

    config, _ = PretrainedConfig.get_config_dict(model)
    return str(config.get("model_type")).startswith("glm")


def publish(args: argparse.Namespace, results: Results) -> None:
    all_rows = args.all_rows or bool(vars(args).get("match"))
    print(report.render(results, all_rows=all_rows))
    if args.json:
        results.save(args.json)
    if args.markdown:
        args.markdown.write_text(report.render(results, markdown=True, all_rows=all_rows))
    if args.chart:
        report.chart(results, args.chart)


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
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
    except (
        KeyboardInterrupt,
        AssertionError,
        ImportError,
        OSError,
        RuntimeError,
        ValueError,
        re.error,
    ) as error:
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
