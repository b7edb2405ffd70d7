"""Runs the tests in parts, two at once, and prints the ten slowest files. tools/test calls it."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import psutil

from suites.parts import Part, all_parts
from suites.passed import PassedParts

_AT_ONCE = 2  # a part with its servers may take 10 GiB
_LONGEST_PART = 5400  # seconds
_GRACE = 10  # seconds, for a part to end after an interrupt


class Run:
    def __init__(self, part: Part, folder: Path) -> None:
        self.part, self._began = part, time.monotonic()
        self._log, self._report = (folder / f"{part.name}.{suffix}" for suffix in ("log", "xml"))
        command = [*part.command, "-q", f"--junitxml={self._report}", *part.arguments]
        env = os.environ | {"FASTPATH_FFMPEG": "pyav", **part.env}
        if "SGLANG_VERSION" in part.env:  # the older release is tested on another Python too
            env["PYTHON"] = subprocess.check_output(["tools/find-python", "3.12"], text=True).strip()
        print(f"Started: {part.name}", flush=True)
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def show(self) -> None:
        outcome = "Failed" if self.process.returncode else "Passed"
        print(f"\n{outcome} in {time.monotonic() - self._began:.0f} s: {self.part.name}")
        print(self._log.read_text(errors="replace"), flush=True)

    def milliseconds(self) -> Counter[str]:
        """Of each of its files."""
        found: Counter[str] = Counter()
        for test in ElementTree.parse(self._report).iter("testcase") if self._report.exists() else ():
            file = test.attrib["classname"].rpartition(".")[0].replace(".", "/")
            found[f"{file}.py ({self.part.name})"] += round(1000 * float(test.attrib["time"]))
        return found

    def is_over(self) -> bool:
        if time.monotonic() - self._began > _LONGEST_PART:
            self.stop()
        return self.process.poll() is not None

    def stop(self) -> None:
        """As Ctrl-C would, so that pytest says where it was and stops its servers. Then whatever is left."""
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            descendants = psutil.Process(self.process.pid).children(recursive=True)
            os.killpg(self.process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_GRACE)
            for one in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
        self.process.kill()
        self.process.wait()


def run(chosen: Sequence[Part], folder: Path, on_pass: Callable[[str], None]) -> list[Run]:
    waiting, running, done = list(chosen), list[Run](), list[Run]()
    try:
        while waiting or running:
            while waiting and len(running) < _AT_ONCE:
                running.append(Run(waiting.pop(0), folder))
            time.sleep(0.2)
            for ended in [one for one in running if one.is_over()]:
                running.remove(ended)
                done.append(ended)
                ended.show()
                if ended.process.returncode == 0:
                    on_pass(ended.part.name)
    finally:
        for one in running:
            one.stop()
            one.show()
    return done


def summary(runs: Sequence[Run]) -> int:
    slowest = sum((one.milliseconds() for one in runs), Counter[str]()).most_common(10)
    print("The ten slowest parts, which shared the cores with others:")
    print(*(f"{milliseconds / 1000:6.0f} s  {name}" for name, milliseconds in slowest), sep="\n")
    failed = [one.part.name for one in runs if one.process.returncode]
    print(f"\nThese parts failed: {', '.join(failed)}." if failed else "\nEvery part passed.")
    return int(bool(failed))


def choose(passed: PassedParts) -> list[Part]:
    """Returns the parts that the command line asks for."""
    parts = {part.name: part for part in all_parts()}
    parser = argparse.ArgumentParser("tools/test", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="run each part that has not passed on this tree")
    choice.add_argument("--part", action="append", choices=parts, help="run this part. It may be repeated")
    choice.add_argument("--list", action="store_true", help="show the parts, and which have passed")
    args = parser.parse_args()
    if args.list:
        for name, part in parts.items():
            how_often = "rare" if part.is_rare else "usual"
            print(f"{name:16} {how_often:6} {'passed' if name in passed else 'to do'}")
        parser.exit()
    if args.part:
        return [parts[name] for name in dict.fromkeys(args.part)]
    if not args.all:
        return [part for part in parts.values() if not part.is_rare]
    if done := [name for name in parts if name in passed]:
        print(f"These parts have passed on this tree already: {', '.join(done)}.")
    return [part for part in parts.values() if part.name not in passed]


def main() -> int:
    passed = PassedParts(Path.cwd())
    chosen = choose(passed)
    for part in chosen:
        passed.discard(part.name)
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="fastpath-suite-") as folder:
            return summary(run(chosen, Path(folder), passed.add))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
