"""Gives each worker a private folder in shared memory, and removes those whose worker is gone.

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

from sglang_vl_fastpath.processor.cache import reaper
from sglang_vl_fastpath.processor.cache.reaper import SHM

_PREFIX = "sglang_vl_fastpath-"


class Folder:
    """One worker's folder.

    Its name is `<prefix><pid namespace>-<server's pid>-<worker's pid>-<reaper's tag><random>`.
    """

    def __init__(self, server: int) -> None:
        self._server = f"{_namespace_prefix()}{server}-"
        draft = Path(tempfile.mkdtemp(prefix=f".{self._server}{os.getpid()}-{reaper.tag()}", dir=SHM))
        lock = os.open(draft, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.path = draft.rename(draft.with_name(draft.name[1:]))  # a sweep sees it only once it is locked
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def of_the_server(self) -> list[Path]:
        """Returns this folder, and those of the server's other workers."""
        return _own_folders(self._server)


def sweep() -> None:
    """Removes the folders of servers whose reaper was killed with them, as in a container."""
    for path in _own_folders(_PREFIX):
        with contextlib.suppress(OSError):  # the folder's worker is alive, or another sweep has taken it
            lock = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(lock)


@atexit.register
def remove_all_of_this_server() -> None:
    """Removes this process's folders and those of its workers, which SGLang ends with SIGKILL.

    The reapers cannot be relied on for that: if the server is a container's first process, they end with it.
    """
    for path in _own_folders(_namespace_prefix()):
        _, _, server, worker, *_ = path.name.split("-")
        if str(os.getpid()) in (server, worker):
            shutil.rmtree(path, ignore_errors=True)


def _namespace_prefix() -> str:
    return f"{_PREFIX}{os.stat('/proc/self/ns/pid').st_ino}-"


def _own_folders(prefix: str) -> list[Path]:
    """Returns this user's folders that have the prefix. Anyone can make a folder in /dev/shm."""
    found = []
    for path in SHM.glob(f"{prefix}*"):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR((status := path.lstat()).st_mode) and status.st_uid == os.geteuid():
                found.append(path)
    return found


def _remove(path: Path, lock: int, creator: int) -> None:
    if os.getpid() == creator:  # a forked child must leave its parent's folder alone
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)
