"""Runs the tests in parts, several at once, and prints the ten slowest. tools/test calls it."""

import argparse
import contextlib
import ctypes.util
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil

_AT_ONCE = 2  # a part with its servers may take 10 GiB
_LONGEST, _GRACE = 5400, 10  # seconds, for a part and for its end after an interrupt
_UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # the tensors are small, and other parts need the cores
_CARDS = "test/srt/models/test_cards.py"
# These run with torch.compile, and with every thread.
_TOWERS = [
    f"test/srt/models/test_{name}.py" for name in ("towers", "tower_fixes", "scheduler", "work_counts")
]
_WHOLE_VERIFY = "test/tools/test_cli.py::TestVerify::test_every_patch_is_checked"


class Part(NamedTuple):
    name: str
    arguments: str  # pytest's
    env: Mapping[str, str] = {}
    command: Sequence[str] = ("tools/test",)


def _older_line(everything: bool) -> list[Part]:
    python = subprocess.check_output(["tools/find-python", "3.12"], text=True).strip()
    env = {"SGLANG_VERSION": "0.5.23", "PYTHON": python, **_UNCOMPILED, **_ONE_THREAD}
    # Qwen2.5-VL is the one family whose attention differs between the lines.
    servers = "test/servers/test_families.py"
    if not everything:
        chosen = f"{servers} test/patcher/test_digests.py -k 'qwen2_5_vl or TestDigests'"
        return [Part("SGLang 0.5.23", chosen, env)]
    servers += f" test/servers/test_two_ranks.py test/servers/test_new_media.py {_WHOLE_VERIFY}"
    servers += " test/servers/test_makers.py test/servers/test_positions.py"
    servers += " test/servers/test_next_release.py test/servers/test_routes.py"
    chosen = "TestServers and qwen2_5 or TestMakers and qwen3 or TestPositions or TestVerify"
    chosen += " or python_c or tensor_parallel or samples or survive or TestRoutes"
    return [
        Part("models on 0.5.23", "test/srt/models -k 'not TestRanks and (not TestCards or h100)'", env),
        Part("servers on 0.5.23", f"{servers} -k '{chosen}'", env),
        Part("ops and patcher on 0.5.23", "test/patcher test/srt/ops -m sglang -k 'not TestUpgrades'", env),
    ]


def _systems_ffmpeg() -> list[Part]:
    """torchcodec seeks differently with each FFmpeg. All other parts use PyAV's."""
    if not ctypes.util.find_library("avcodec"):
        print("This system has no FFmpeg, so the video tests run with PyAV's alone.")
        return []
    files = " ".join(f"test/srt/models/test_{name}.py" for name in ("video_fixes", "media", "checks"))
    chosen = "test_video_fixes or video or clip or mpeg_ts or each_is_served"
    env = {"FASTPATH_FFMPEG": "system", **_UNCOMPILED, **_ONE_THREAD}
    return [Part("the system's FFmpeg", f"{files} -k '{chosen}'", env)]


def _ignoring(*files: str) -> str:
    return " ".join(f"--ignore {file}" for file in files)


def parts(everything: bool) -> list[Part]:
    """The longest first. The servers are one part, so that its tests can share them."""
    usual = "" if everything else "-m 'not rare'"
    return [
        Part("servers", f"test/servers {usual}"),
        Part("media", f"test/srt/models {_ignoring(_CARDS, *_TOWERS)} {usual}", _UNCOMPILED | _ONE_THREAD),
        Part("towers", f"{' '.join(_TOWERS)} {usual}"),
        # On this line the packaging test makes the whole run of `verify`, from a read-only installation.
        Part("tools", f"test/tools --deselect {_WHOLE_VERIFY} {usual}"),
        Part("pretend cards", f"{_CARDS} {usual}"),
        *_older_line(everything),
        Part("ops and patcher", f"test/srt/ops test/patcher {usual}"),
        *(_systems_ffmpeg() if everything else []),
        Part("Python 3.13 without SGLang", "", command=("tools/test-plain", "3.13")),
    ]


class Run:
    def __init__(self, part: Part, folder: Path) -> None:
        self.part, self._began = part, time.monotonic()
        self._log, self._report = (folder / f"{part.name}.{suffix}" for suffix in ("log", "xml"))
        command = [*part.command, "-q", f"--junitxml={self._report}", *shlex.split(part.arguments)]
        env = os.environ | {"FASTPATH_FFMPEG": "pyav", **part.env}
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
        if time.monotonic() - self._began > _LONGEST:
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


def run(chosen: Sequence[Part], folder: Path) -> list[Run]:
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


def main() -> int:
    parser = argparse.ArgumentParser("tools/test", description=__doc__)
    parser.add_argument("--all", action="store_true", help="add the tests that are marked `rare`")
    chosen = parts(parser.parse_args().all)
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="fastpath-suite-") as folder:
            return summary(run(chosen, Path(folder)))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
