"""Real servers that skip their imports, which are most of a boot. `test_ways_to_start.py` spawns."""

import multiprocessing
import sys
from pathlib import Path

from sglang_vl_fastpath.testing.server import STOCK, Server

sys.path.append(str(Path(__file__).with_name("startup")))
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["forking"])


class ForkedServer(Server):
    """The package comes in through SGLang's plugin entry point. The code `prelude` runs first."""

    def __init__(self, model, setting, flags=(), env=None, prelude=""):
        super().__init__(model, setting, flags, STOCK, env)
        self._prelude = prelude

    def _launch(self, command, env, log):
        call = (command[len(STOCK) :], env, str(log), self._prelude)
        process = _context.Process(target=exec, args=(f"import forking; forking.serve(*{call!r})", {}))
        process._config.pop("sglang_vl_fastpath", None)  # this process's own setting is not the server's
        process.start()
        process.poll, process.wait = lambda: process.exitcode, process.join  # as Popen has them
        return process
