"""Starts a real SGLang server on 127.0.0.1, and leaves no process of it behind."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil
import requests

from sglang_vl_fastpath.processor.cache.folders import sweep
from sglang_vl_fastpath.testing import probe
from sglang_vl_fastpath.testing.environment import add_probe, has_gpu, sglang_environment
from sglang_vl_fastpath.testing.families import family_named

CPU_FLAGS = shlex.split(
    "--device cpu --attention-backend torch_native --mm-attention-backend sdpa --sampling-backend pytorch "
    "--disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-overlap-schedule --sleep-on-idle "
    # The tokens bound the pool. SGLang takes all that the host's memory fills by during a boot for this
    # server's weights, so a small fraction would fail whenever other processes grow meanwhile.
    "--max-total-tokens 131072 --mem-fraction-static 0.95 "
    "--chunked-prefill-size 8192"  # as on an H100
)
_SHARED_GPU_FLAGS = shlex.split(
    "--max-total-tokens 65536 --mem-fraction-static 0.2 --cuda-graph-max-bs-decode 8"
)
STOCK = (sys.executable, "-m", "sglang.launch_server")
IMPORT_FIRST = (
    sys.executable,
    "-c",
    "import sglang_vl_fastpath, runpy; runpy.run_module('sglang.launch_server', run_name='__main__')",
)


def generated_model_flags() -> list[str]:
    """By default a server takes most of a card. With these, several that serve a generated model share it."""
    return _SHARED_GPU_FLAGS if has_gpu() else []


def generated_model_env(family: str) -> dict[str, str]:
    """With this, SGLang's embedding cache refuses the items that it refuses for the real model."""
    return {probe.CACHE_SCALE: str(family_named(family).embedding_scale)}


class ServerError(RuntimeError):
    """The server did not start, or stopped. The message ends with its last lines."""


class Server:
    """Use as a context manager, or call `start`, `wait` and `stop` to boot several at once.

    `setting` is the value of SGLANG_VL_FASTPATH, and None leaves it unset. Unless `command` says
    otherwise, `off` starts stock SGLang and anything else imports the package first.
    """

    def __init__(
        self,
        model: Path | str,
        setting: str | None,
        flags: Sequence[str] = (),
        command: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.setting = setting
        self._command = [
            *(command or (STOCK if setting == "off" else IMPORT_FIRST)),
            "--model-path",
            str(model),
        ]
        self._command += [*([] if has_gpu() else CPU_FLAGS), *flags]
        self._env = dict(env or {})
        self._cleanup = contextlib.ExitStack()
        self._http = requests.Session()
        self._http.trust_env = False  # never send loopback traffic to a proxy

    def __enter__(self) -> Self:
        try:
            return self.start().wait()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *exc: object) -> None:
        self.stop()

    def start(self) -> Self:
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fastpath-server-")))
        env = sglang_environment(folder) | self._env
        add_probe(env, folder)
        env.pop("SGLANG_VL_FASTPATH", None)
        if self.setting is not None:
            env["SGLANG_VL_FASTPATH"] = self.setting
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._log_file = folder / "log"
        self._log_file.touch()
        address = ["--host", "127.0.0.1", "--port", str(port)]
        self.process = self._launch([*self._command, *address], env, self._log_file)
        self._cleanup.callback(self._kill)
        return self

    def _launch(self, command: list[str], env: dict[str, str], log: Path) -> "subprocess.Popen[bytes]":
        with log.open("ab") as file:
            return subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )

    def wait(self, timeout: float = 1800, ready: str = "ready to roll", times: int = 1) -> Self:
        deadline = time.monotonic() + timeout
        while self.log().count(ready) < times:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.error("the server did not start")
            time.sleep(0.2)
        return self

    def stop(self) -> None:
        self._cleanup.close()

    def _kill(self) -> None:
        processes = self.processes()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in processes:  # those that left the group
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        psutil.wait_procs(processes[1:], timeout=0.2)
        sweep()  # a killed server leaves its media cache in shared memory

    def processes(self) -> list[psutil.Process]:
        """The HTTP process, then its descendants."""
        try:
            main = psutil.Process(self.process.pid)
            return [main, *main.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def pin_cores(self) -> None:
        """Gives the HTTP process one core, and all other processes a second one."""
        first, second, *_ = sorted(os.sched_getaffinity(0))
        for process in self.processes():
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, {first if process.pid == self.process.pid else second})

    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    def error(self, what: str) -> ServerError:
        return ServerError(f"{what}; its last lines:\n" + "\n".join(self.log().splitlines()[-40:]))

    def patches(self, event: str) -> dict[int, set[str]]:
        """By process id, the patches that the log reports as `patched`, in a summary, or as `using`."""
        found: dict[int, set[str]] = {}
        for pid, names in re.findall(rf"sglang_vl_fastpath\[pid (\d+)\] INFO: {event} ([\w, ]+)", self.log()):
            found.setdefault(int(pid), set()).update(names.split(", "))
        return found

    def tower_passes(self) -> dict[int, float]:
        """By process id, how many items have gone through the tower. Half of a video is half a pass."""
        found: dict[int, float] = defaultdict(float)
        for pid, items in re.findall(re.escape(probe.MARK).replace(r"\{\}", r"([\d.e-]+)"), self.log()):
            found[int(pid)] += float(items)
        return {pid: round(passes, 6) for pid, passes in found.items()}

    def fixes(self) -> Counter[str]:
        """How often each has acted."""
        return Counter(re.findall(probe.FIX_MARK.format(r"(\w+)"), self.log()))

    def get(self, path: str, timeout: float = 300) -> requests.Response:
        return self._http.get(self.url + path, timeout=timeout)

    def post(self, path: str, body: Any = None, timeout: float = 300) -> requests.Response:
        return self._http.post(self.url + path, json=body, timeout=timeout)


def free_port() -> int:
    """A port below the ephemeral range, since SGLang derives further ports by adding to it."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 10000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
