"""The `serve` command: the same requests to each side's server, in alternating rounds."""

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
from bench.sides import Side
from bench.workloads import Workload
from sglang_vl_fastpath.testing.server import Server


def _order(sides: Sequence[Side], round_number: int) -> Sequence[Side]:
    return sides[:: -1 if round_number % 2 else 1]


@dataclass
class Comparison:
    name: str
    model: str
    flags: Sequence[str]
    sides: Sequence[Side]  # the baseline, ours, and any peers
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
        self._samples = defaultdict(lambda: {side.name: [] for side in self.sides})
        if self.together:
            self._run_together()
        else:
            self._run_in_turn()
        for (workload, metric, unit), samples in self._samples.items():
            taken = {side: values for side, values in samples.items() if values}
            results.rows.append(
                Row(self.name, workload, metric, unit, taken, higher_is_better=unit in ("per s", "%"))
            )
        results.agreement += [self._agreement(w.name) for w in self.workloads if not w.with_text_clients]
        for side, patches in self._used.items():
            results.notes.append(f"{self.name}, {side}: used {', '.join(sorted(patches)) or 'no patch'}.")

    def _run_together(self) -> None:
        with self._servers(self.sides) as servers:
            for workload in self.workloads:
                taking = [side for side in self.sides if side.takes(workload)]
                for side in taking:
                    self._warm_up(side.name, servers[side.name], workload)
                for number in range(self.rounds):
                    for side in _order(taking, number):
                        self._measure(side.name, servers[side.name], workload, number)

    def _run_in_turn(self) -> None:
        """A fresh boot for every sample, in the order A B, B A, so that drift falls on both sides."""
        for number in range(self.rounds):
            for side in _order(self.sides, number):
                with self._servers([side]) as servers:
                    for workload in filter(side.takes, self.workloads):
                        self._warm_up(side.name, servers[side.name], workload)
                        self._measure(side.name, servers[side.name], workload, number)

    @contextlib.contextmanager
    def _servers(self, sides: Sequence[Side]) -> Iterator[dict[str, Server]]:
        self._say(f"starting {' and '.join(side.name for side in sides)}")
        with contextlib.ExitStack() as stack:
            servers = {
                side.name: Server(self.model, side.setting, [*self.flags, *side.flags], env=self.env)
                for side in sides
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
                if bool(server.patches("patched")) != (server.setting != "off"):
                    raise server.error(
                        f"the {side} server is not patched as SGLANG_VL_FASTPATH={server.setting} asks"
                    )

    def _warm_up(self, side: str, server: Server, workload: Workload) -> None:
        if workload.with_text_clients and ("long_video", side) in self._answers:
            return  # that one sent the same size of video
        self._say(f"{workload.name}: warming up {side}")
        messages = workload.requests(-1)[0]
        client.start_round(server, workload, -1, self.concurrency)
        start = time.perf_counter()
        self._answers[workload.name, side] = client.logprobs(server, messages)
        if workload.with_text_clients or workload.name == "long_video":
            self._window = self._window or time.perf_counter() - start
        client.flush_caches(server)

    def _measure(self, side: str, server: Server, workload: Workload, number: int) -> None:
        self._say(f"{workload.name}: round {number + 1} of {self.rounds}, {side}")
        for (metric, unit), value in client.run_round(
            server, workload, number, self.concurrency, self._window
        ).items():
            self._samples[workload.name, metric, unit][side].append(value)
        client.flush_caches(server)  # an idle side would hold gigabytes, and a killed one leave them behind

    def _agreement(self, workload: str) -> dict[str, Any]:
        baseline, ours = (self._answers[workload, side.name] for side in self.sides[:2])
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
