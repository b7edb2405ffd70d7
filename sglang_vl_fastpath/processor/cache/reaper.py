"""Removes this process's files in shared memory once it has ended, however it ends.

A shell waits on a pipe that only this process can write to. It has a session of its own and is nobody's
child here, so neither a signal to the process group nor SGLang's killing of its children reaches it.
"""

import os
import subprocess
import threading
import uuid
from pathlib import Path

from sglang_vl_fastpath.telemetry.log import logger

SHM = Path("/dev/shm")

_SCRIPT = """trap '' HUP INT TERM; exec 3<&0; (read _ <&3; rm -rf -- "$1"/*"$2"* "$1"/.*"$2"*) &"""
_lock = threading.Lock()
_tag: str | None = None
_pipe: int | None = None


def tag() -> str:
    """Returns this process's tag.

    A file directly in shared memory that has it in its name goes with the process.
    """
    global _tag
    with _lock:
        if _tag is None:
            _start(_tag := uuid.uuid4().hex[:16])
        return _tag


def _start(name: str) -> None:
    global _pipe
    reading, _pipe = os.pipe()
    try:
        command = ["/bin/sh", "-c", _SCRIPT, "sglang_vl_fastpath-reaper", str(SHM), name]
        quiet = subprocess.DEVNULL
        subprocess.run(command, stdin=reading, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
    except OSError as error:
        logger.warning(
            "if this process is killed, its media stays in %s until the next start: %s", SHM, error
        )
    finally:
        os.close(reading)


def _forget() -> None:
    """Closes the pipe in a forked child, which must not keep its parent's files alive."""
    global _lock, _tag, _pipe
    if _pipe is not None:
        os.close(_pipe)
    _lock, _tag, _pipe = threading.Lock(), None, None


os.register_at_fork(after_in_child=_forget)
