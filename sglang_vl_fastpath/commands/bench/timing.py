"""Times the sides of one case in alternating rounds, after checking their outputs against each other."""

import copy
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sglang_vl_fastpath.commands.bench import memory
from sglang_vl_fastpath.commands.bench.results import Row
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.parts import setting, used

OURS = "fastpath"
FLOOR = "copy"  # moves the same bytes and computes nothing, so its output is not checked
_SECONDS_A_SAMPLE = 0.05
# By default a case gets as many rounds as fit into so many seconds, within these bounds.
_SECONDS_A_CASE = 4
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 9


@dataclass
class Side:
    call: Callable[[], Any]
    patch: str | None = None  # runs with the patches on, and this one must be used
    beside: str = ""  # other opt-in patches, as in ",+triton"

    @property
    def setting(self) -> str:
        return f"on,-fixes,-chat_prefix,+{self.patch}{self.beside}" if self.patch else "off"


@dataclass
class Case:
    name: str
    size: str
    sides: dict[str, Side]  # the baseline, ours, then peers
    check: Callable[[Any, Any], None] = assert_identical
    reset: Callable[[], Any] = lambda: None  # restores inputs that a side overwrites
    excluded: Callable[[], float] = lambda: 0.0  # running total of the seconds that do not count
    metric: str = "time"
    with_memory: bool = False


def measure(case: Case, rounds: int | None) -> list[Row]:
    seconds = _check(case)
    repeats = {name: max(1, int(_SECONDS_A_SAMPLE / one_call)) for name, one_call in seconds.items()}
    if rounds is None:
        rounds = min(max(int(_SECONDS_A_CASE / sum(seconds.values())), _FEWEST_ROUNDS), _MOST_ROUNDS)
    samples: dict[str, list[float]] = {name: [] for name in case.sides}
    rises: dict[str, list[float]] = {name: [] for name in case.sides}
    for index in range(rounds):
        for name in list(case.sides)[:: -1 if index % 2 else 1]:
            with setting(case.sides[name].setting):
                case.reset()
                if repeats[name] > 1:
                    case.sides[name].call()  # the other sides have pushed its data out of the caches
                before = memory.restart_peak(os.getpid()) if case.with_memory else 0
                samples[name].append(1e3 * _seconds(case, case.sides[name], repeats[name]))
                rises[name] += [memory.peak(os.getpid()) - before] if case.with_memory else []
    rows = [Row(case.name, case.size, case.metric, "ms", samples)]
    return rows + [Row(case.name, case.size, "rise in memory", "MiB", rises)] * case.with_memory


def _check(case: Case) -> dict[str, float]:
    """Compares each side's output with the baseline's, and returns the seconds of one call of each."""
    seconds, expected = {}, None
    for name, side in case.sides.items():
        with setting(side.setting):
            case.reset()
            output = side.call()
            if side.patch and side.patch not in used():
                raise AssertionError(f"{case.name}, {case.size}: {side.patch} did not run")
            if expected is None:
                expected = copy.deepcopy(output)  # later calls may write to it
            elif name != FLOOR:
                try:
                    case.check(output, expected)
                except AssertionError as error:
                    raise AssertionError(f"{case.name}, {case.size}: {name} differs: {error}") from error
            seconds[name] = _seconds(case, side, 1)
    return seconds


def _seconds(case: Case, side: Side, repeats: int) -> float:
    start = now() - case.excluded()
    for _ in range(repeats):
        side.call()
    return (now() - case.excluded() - start) / repeats


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
