"""The `serve` command: the same requests to each side's server, in alternating rounds."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from sglang_vl_fastpath.commands.bench import agreement, client, memory
from sglang_vl_fastpath.commands.bench.results import Results, Row
from sglang_vl_fastpath.commands.bench.running import RunningServer
from sglang_vl_fastpath.commands.bench.sides import Side
from sglang_vl_fastpath.commands.bench.workloads import Workload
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
    on_sample: Callable[[], None] = lambda: None  # called when the results have grown
    running: Mapping[str, RunningServer] | None = None  # by side, if none is to be booted
    pins_cores: bool = False

    _results: Results = field(init=False)
    _bar: tqdm = field(init=False)
    _rows: dict[tuple[str, str, str], Row] = field(default_factory=dict)
    _window: float = 0  # for which text clients arrive: as long as the baseline's first long video took
    _answers: dict[tuple[str, str], dict[str, agreement.Answer]] = field(default_factory=dict)
    _fixes: dict[tuple[str, str], dict[str, set[str]]] = field(default_factory=dict)  # as `_answers`
    _had_a_long_video: set[client.Server] = field(default_factory=set)
    _used: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def run(self, results: Results) -> None:
        """Every sample goes into `results` at once, so that an interrupted run loses only the last."""
        self._results = results
        pairs = sum(side.takes(workload) for side in self.sides for workload in self.workloads)
        steps = pairs * (self.rounds + (1 if self.together else self.rounds))  # with the warm-ups
        self._bar = tqdm(total=steps, unit="step", disable=None)  # only on a terminal
        try:
            self._run_together() if self.together else self._run_in_turn()
        finally:
            self._bar.close()
            for side, patches in self._used.items():
                results.notes.append(f"{self.name}, {side}: used {', '.join(sorted(patches)) or 'no patch'}.")

    def _run_together(self) -> None:
        with contextlib.nullcontext(self.running) if self.running else self._servers(self.sides) as servers:
            for workload in self.workloads:
                taking = [side for side in self.sides if side.takes(workload)]
                for side in taking:
                    self._warm_up(side.name, servers[side.name], workload)
                    self._bar.update()
                for number in range(self.rounds):
                    for side in _order(taking, number):
                        self._measure(side.name, servers[side.name], workload, number)
                        self._bar.update()

    def _run_in_turn(self) -> None:
        """A fresh boot for every sample, in the order A B, B A, so that drift falls on both sides."""
        for number in range(self.rounds):
            for side in _order(self.sides, number):
                with self._servers([side]) as servers:
                    for workload in filter(side.takes, self.workloads):
                        self._warm_up(side.name, servers[side.name], workload)
                        self._measure(side.name, servers[side.name], workload, number)
                        self._bar.update(2)

    @contextlib.contextmanager
    def _servers(self, sides: Sequence[Side]) -> Iterator[Mapping[str, client.Server]]:
        self._say(f"starting {' and '.join(side.name for side in sides)}")
        env = self.env | ({"OMP_NUM_THREADS": "1"} if self.pins_cores else {})
        with contextlib.ExitStack() as stack:
            servers = {
                side.name: Server(
                    self.model, side.setting, [*self.flags, *side.flags], env=env | dict(side.env)
                )
                for side in sides
            }
            for server in servers.values():
                stack.callback(server.stop)
                server.start()
            try:
                for side, server in servers.items():
                    if bool(server.wait().patches("patched")) != (server.setting != "off"):
                        raise server.error(
                            f"the {side} server is not patched as SGLANG_VL_FASTPATH={server.setting} asks"
                        )
                    if self.pins_cores:
                        server.pin_cores()
                yield servers
            except KeyboardInterrupt as interrupt:
                for side, server in servers.items():
                    interrupt.add_note(str(server.error(f"stopped {side}")))
                raise
            finally:
                for side, server in servers.items():
                    self._used[side].update(*server.patches("using").values())

    def _warm_up(self, side: str, server: client.Server, workload: Workload) -> None:
        if workload.with_text_clients and server in self._had_a_long_video:
            return
        if workload.name == "long_video":
            self._had_a_long_video.add(server)
        self._say(f"{workload.name}: warming up {side}")
        is_first = (workload.name, side) not in self._answers
        requests = dict(zip([""], workload.requests(-1)))
        if is_first and (workload.files or workload.is_a_sequence):
            requests = dict(workload.files) or {
                f"turn {n}": one for n, one in enumerate(workload.requests(-1), 1)
            }
        client.start_round(server, workload, -1, self.concurrency)
        so_far = server.fixes()
        start, answers, fixes = time.perf_counter(), {}, {}
        for name, messages in requests.items():
            try:
                answers[name] = client.logprobs(server, messages)
            except client.Refused as refusal:
                if name not in workload.files or side != self.sides[0].name:
                    raise server.error(f"{side} refused {name or 'a request'} ({refusal})") from None
                del workload.files[name]
                self._note(f"Skipped {name}: {side} refused it ({refusal}).")
            before, so_far = so_far, server.fixes()
            fixes[name] = set(so_far - before)
        if workload.with_text_clients or workload.name == "long_video":
            self._window = self._window or time.perf_counter() - start
        client.flush_caches(server)
        if is_first:
            self._answers[workload.name, side], self._fixes[workload.name, side] = answers, fixes
            if side == self.sides[1].name and answers:
                self._compare(workload)

    def _compare(self, workload: Workload) -> None:
        first, second = ((workload.name, side.name) for side in self.sides[:2])
        answers = self._answers[second]
        on_one_side = {name: self._fixes[first][name] ^ self._fixes[second][name] for name in answers}
        alike = {name: answer for name, answer in answers.items() if not on_one_side[name]}
        if acted := sorted(set[str]().union(*on_one_side.values())):
            self._note(
                f"In {workload.name}, fixes changed what the model sees in {len(answers) - len(alike)} of "
                f"{len(answers)} compared requests ({', '.join(acted)}), so their answers are left out of "
                "the agreement. With -fixes in the setting, both sides get the same inputs."
            )
        if not alike:
            return
        figures, differing = agreement.compare(self._answers[first], alike)
        self._results.agreement.append({"model": self.name, "workload": workload.name, **figures})
        if any(differing):
            self._note(f"The two sides chose different tokens for {', '.join(differing)}.")

    def _measure(self, side: str, server: client.Server, workload: Workload, number: int) -> None:
        if not workload.requests(number):  # all its files were refused
            return
        self._say(f"{workload.name}: round {number + 1} of {self.rounds}, {side}")
        before = None if self.running else memory.on_the_cards()
        metrics = client.run_round(server, workload, number, self.concurrency, self._window)
        if before is not None and (after := memory.on_the_cards()) is not None:
            metrics["GPU memory gained during a round", "MiB"] = after - before
            if not self.together:  # or the other sides' memory would count too
                metrics["GPU memory in use", "MiB"] = after
        for (metric, unit), value in metrics.items():
            key = (workload.name, metric, unit)
            if key not in self._rows:
                self._rows[key] = Row(self.name, *key, {}, higher_is_better=unit in ("per s", "%"))
                self._results.rows.append(self._rows[key])
            samples = self._rows[key].samples
            samples.setdefault(side, []).append(value)
            self._rows[key].samples = {s.name: samples[s.name] for s in self.sides if s.name in samples}
        self.on_sample()
        client.flush_caches(server)  # an idle side would hold gigabytes, and a killed one leave them behind

    def _note(self, note: str) -> None:
        tqdm.write(f"{self.name}: {note}", sys.stderr)
        self._results.notes.append(f"{self.name}: {note}")

    def _say(self, message: str) -> None:
        if self._bar.disable:
            print(f"{self.name}: {message}", file=sys.stderr, flush=True)
        else:
            self._bar.set_description(f"{self.name}: {message}")
