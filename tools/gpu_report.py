"""Runs the GPU tests, `verify` and the ops benchmark, goes on past a failure, and writes one report.

Needs `pip install av matplotlib parameterized pytest tabulate`. Exits with 1 if a step failed or a check
ran out of time, and with 2 if torch sees no GPU.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

os.environ["SGLANG_VL_FASTPATH"] = "off"

from sglang_vl_fastpath.commands.bench import ops, report
from sglang_vl_fastpath.commands.bench.results import Results
from sglang_vl_fastpath.testing.environment import sglang_environment

ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 10  # for a step to report what it has finished
# Neither shows in an exit code: `verify` passes over what it cannot run, and a late benchmark is interrupted.
_SIGNS_OF_FAILURE = ("cannot run here: ", "this op failed: ")


class Step(NamedTuple):
    name: str
    arguments: list[str]
    ends_by: float  # as a share of the whole time, so that a quick step leaves its rest to the next
    setting: str = "off"


def steps(results: Path) -> list[Step]:
    tests = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    # What says most about a GPU comes first, in case the time runs out.
    order = dict.fromkeys(
        ["tower_whole", "add_rms_norm", "add_layer_norm", "add_pos_embed", "tower", *ops.OPS]
    )
    benchmark = ["tools/benchmark.py", "ops", "--rounds", "5", "--json", str(results), "--only", *order]
    return [
        Step("verify", ["-m", "sglang_vl_fastpath", "verify"], 0.35, "on,+triton,+tower_graph"),
        Step(
            "tests",
            [*tests, "test/gpu/test_tower_graph.py", "test/gpu/test_requests.py", "test/srt/ops"],
            0.55,
        ),
        Step("servers", [*tests, "test/gpu/test_servers.py"], 0.8),
        Step("benchmark", benchmark, 1),
    ]


def run(step: Step, env: dict[str, str], seconds: float) -> dict[str, Any]:
    start, outcome = time.monotonic(), None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=env | {"SGLANG_VL_FASTPATH": step.setting},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(max(seconds - _GRACE_SECONDS, 1)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            _stop(process)
        log.seek(0)
        output = log.read()
    if any(sign in output for sign in _SIGNS_OF_FAILURE):
        outcome = "failed"
    spent = round(time.monotonic() - start)
    return {"name": step.name, "outcome": outcome, "seconds": spent, "output": output[-20_000:]}


def _stop(process: "subprocess.Popen[bytes]") -> None:
    for stop in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, stop)
            process.wait(_GRACE_SECONDS)


def markdown(done: list[dict[str, Any]], results: Results) -> str:
    summary = "".join(f"| {step['name']} | {step['outcome']} | {step['seconds']} |\n" for step in done)
    outputs = "".join(f"\n## Output of {step['name']}\n\n````\n{step['output']}\n````\n" for step in done)
    header = "# GPU report\n\n| Step | Outcome | Seconds |\n|---|---|---|\n"
    return f"{header}{summary}\n{report.render(results, markdown=True)}{outputs}"


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser("tools/gpu-report", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="FOLDER", help="gets gpu-report.md and .json"
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="a step that is late is cut short")
    args = parser.parse_args()
    if not args.out.is_dir():
        parser.error(f"there is no folder {args.out}")
    results = Results.start("ops", {})

    done: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(prefix="fastpath-") as folder:
        env, stored = sglang_environment(Path(folder)), Path(folder, "results.json")
        if not results.hardware["gpu"] or env.get("CUDA_VISIBLE_DEVICES") == "":
            parser.error("there is no GPU that torch and SGLang can use")
        for step in steps(stored):
            done.append(run(step, env, start + 60 * args.minutes * step.ends_by - time.monotonic()))
            print(f"{step.name}: {done[-1]['outcome']}, {done[-1]['seconds']} s", flush=True)
            results = Results.load(stored) if stored.exists() else results
            whole = {"steps": done, "benchmark": results.as_stored()}
            (args.out / "gpu-report.json").write_text(json.dumps(whole, indent=1, default=str) + "\n")
            (args.out / "gpu-report.md").write_text(markdown(done, results))
    print(f"Wrote gpu-report.md and gpu-report.json to {args.out.resolve()}")
    bad = [(step["name"], step["outcome"]) for step in done if step["outcome"] != "passed"]
    # The benchmark has more cases than fit.
    return int(bad not in ([], [("benchmark", "out of time")]) or not results.rows)


if __name__ == "__main__":
    sys.exit(main())
