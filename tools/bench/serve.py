"""The `serve` command: the same requests to a stock and to a patched server, in alternating rounds."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from bench import client
from bench.results import Results, Row
from bench.workloads import Workload
from sglang_vl_fastpath.testing.server import Server


@dataclass
class Comparison:
    name: str
    model: str
    flags: Sequence[str]
    settings: dict[str, str]  # side -> SGLANG_VL_FASTPATH, the baseline first
    workloads: Sequence[Workload]
    rounds: int
    concurrency: int
    together: bool
    env: dict[str, str]

    _samples: dict[tuple[str, str, str], dict[str, list[float]]] = field(init=False)
    _window: float = 0  # for which text clients arrive: as long as the baseline's first long video took
    _answers: dict[tuple[str, str], client.Answer] = field(default_factory=dict)
    _used: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def run(self, results: Results) -> None:
        self._samples = defaultdict(lambda: {side: [] for side in self.settings})
        if self.together:
            self._run_together()
        else:
            self._run_in_turn()
        for (workload, metric, unit), samples in self._samples.items():
            results.rows.append(
                Row(self.name, workload, metric, unit, samples, higher_is_better=unit == "per s")
            )
        results.agreement += [self._agreement(w.name) for w in self.workloads if not w.with_text_clients]
        for side, patches in self._used.items():
            results.notes.append(f"{self.name}, {side}: used {', '.join(sorted(patches)) or 'no patch'}.")

    def _order(self, round_number: int) -> list[str]:
        return list(self.settings)[:: -1 if round_number % 2 else 1]

    def _run_together(self) -> None:
        with self._servers(list(self.settings)) as servers:
            for workload in self.workloads:
                for side, server in servers.items():
                    self._warm_up(side, server, workload)
                for number in range(self.rounds):
                    for side in self._order(number):
                        self._measure(side, servers[side], workload, number)

    def _run_in_turn(self) -> None:
        """A fresh boot for every sample, in the order A B, B A, so that drift falls on both sides."""
        for number in range(self.rounds):
            for side in self._order(number):
                with self._servers([side]) as servers:
                    for workload in self.workloads:
                        self._warm_up(side, servers[side], workload)
                        self._measure(side, servers[side], workload, number)

    @contextlib.contextmanager
    def _servers(self, sides: list[str]) -> Iterator[dict[str, Server]]:
        self._say(f"starting {' and '.join(sides)}")
        with contextlib.ExitStack() as stack:
            servers = {
                side: Server(self.model, self.settings[side], self.flags, env=self.env) for side in sides
            }
            for server in servers.values():
                stack.callback(server.stop)
                server.start()
            try:
                yield {side: server.wait() for side, server in servers.items()}
            except KeyboardInterrupt as interrupt:
                for side, server in servers.items():
                    interrupt.add_note(str(server.error(f"stopped {side}")))
                raise
            for side, server in servers.items():
                self._used[side].update(*server.patches("using").values())
                if bool(server.patches("patched")) != (self.settings[side] != "off"):
                    raise server.error(
                        f"the {side} server is not patched as SGLANG_VL_FASTPATH={server.setting} asks"
                    )

    def _warm_up(self, side: str, server: Server, workload: Workload) -> None:
        if workload.with_text_clients and ("long_video", side) in self._answers:
            return  # that one sent the same size of video
        self._say(f"{workload.name}: warming up {side}")
        messages, start = workload.requests(-1)[0], time.perf_counter()
        self._answers[workload.name, side] = client.logprobs(server, messages)
        if workload.with_text_clients or workload.name == "long_video":
            self._window = self._window or time.perf_counter() - start

    def _measure(self, side: str, server: Server, workload: Workload, number: int) -> None:
        self._say(f"{workload.name}: round {number + 1} of {self.rounds}, {side}")
        for (metric, unit), value in client.run_round(
            server, workload, number, self.concurrency, self._window
        ).items():
            self._samples[workload.name, metric, unit][side].append(value)

    def _agreement(self, workload: str) -> dict[str, Any]:
        baseline, ours = (self._answers[workload, side] for side in self.settings)
        same = len(list(takewhile(lambda pair: pair[0][0] == pair[1][0], zip(baseline, ours))))
        # A near tie can pick another token; after that one, the two continue different texts.
        compared = [[logprobs for _, logprobs in answer[: same + 1]] for answer in (ours, baseline)]
        return {
            "model": self.name,
            "workload": workload,
            "same tokens": f"{same} of {len(baseline)}",
            "largest logprob difference": float(np.abs(np.subtract(compared[0], compared[1])).max()),
        }

    def _say(self, message: str) -> None:
        print(f"{self.name}: {message}", file=sys.stderr, flush=True)
