"""Each worker's private folder in shared memory, and the removal of those whose worker is gone.

A worker holds a lock on its folder while it lives. Unlike a process id, that also tells the truth about
a server in another container which shares /dev/shm.
"""

import atexit
import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import weakref
from pathlib import Path

from sglang_vl_fastpath.processor import reaper
from sglang_vl_fastpath.processor.reaper import SHM

_PREFIX = "sglang_vl_fastpath-"


class Folder:
    """Named `<prefix><pid namespace>-<server's pid>-<worker's pid>-<reaper's tag><random>`."""

    def __init__(self, server: int) -> None:
        self._server = f"{_here()}{server}-"
        draft = Path(tempfile.mkdtemp(prefix=f".{self._server}{os.getpid()}-{reaper.tag()}", dir=SHM))
        lock = os.open(draft, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.path = draft.rename(draft.with_name(draft.name[1:]))  # a sweep sees it only once it is locked
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def of_the_server(self) -> list[Path]:
        """This folder, and those of the server's other workers."""
        return _owned(self._server)


def sweep() -> None:
    """Remove the folders of servers whose reaper was killed with them, as in a container."""
    for path in _owned(_PREFIX):
        with contextlib.suppress(OSError):  # its worker lives, or another sweep has taken it
            lock = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(lock)


@atexit.register
def remove_all_of_this_process() -> None:
    """Its own folders and those of its workers, which SGLang ends with SIGKILL."""
    for path in _owned(_PREFIX):
        if path.name.startswith(_here()) and str(os.getpid()) in path.name.split("-")[2:4]:
            shutil.rmtree(path, ignore_errors=True)


def _here() -> str:
    return f"{_PREFIX}{os.stat('/proc/self/ns/pid').st_ino}-"


def _owned(prefix: str) -> list[Path]:
    """Anyone can make a folder in /dev/shm, so only this user's count."""
    found = []
    for path in SHM.glob(f"{prefix}*"):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR((status := path.lstat()).st_mode) and status.st_uid == os.geteuid():
                found.append(path)
    return found


def _remove(path: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a child that was forked from it
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)
