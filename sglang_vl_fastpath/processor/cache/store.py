"""Tensors in shared memory within a budget, each with a note and found under one or more names.

An entry is a segment with the tensor's bytes, and a small file that is linked under each name. All of a
server's workers read each other's entries, and each evicts its own. Nothing stays open or mapped here, so
removing the files frees the memory as soon as no request uses it.
"""

import contextlib
import mmap
import os
import pickle
import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from sglang_vl_fastpath.processor.cache.eviction import EntryFiles, EvictionQueue
from sglang_vl_fastpath.processor.cache.folders import Folder
from sglang_vl_fastpath.processor.cache.reaper import SHM

_MOST_RESERVED = 1 << 30  # bytes of /dev/shm stay free for those who cannot ask for room, such as NCCL
_HIT = 0  # the time that a worker gives another worker's note when it uses that entry
_segments = WeakTensorKeyDictionary()


def segment_of(tensor: torch.Tensor) -> Path | None:
    """Returns the file that `tensor` was mapped from, unless it has been written to.

    It may be evicted by now.
    """
    return _segments.get(tensor) if tensor in _segments and tensor._version == 0 else None


class Store:
    """One worker's share of a server's `budget`."""

    def __init__(self, budget: int, workers: int = 1) -> None:
        self.budget = budget // workers
        self.evictions = self._evictions_taken = 0
        self.is_short_of_shm = False  # whether the last eviction was for room in /dev/shm, not for the budget
        self._workers = workers
        self._folder = Folder(os.getppid() if workers > 1 else os.getpid())
        self._lock = threading.Lock()
        # This is held until a removed entry's files are gone, so that no thread fills their room too early.
        # Look-ups need only `_lock`, which is taken second.
        self._removal_lock = threading.Lock()
        self._entries = self._no_entries()
        self._epoch = self._new_file(".epoch")

    def epoch(self) -> Path:
        """Returns a file that stands for the time since the last `clear` by any worker, which removes it."""
        with self._lock:
            if not self._epoch.exists():
                self._entries, self._epoch = self._no_entries(), self._new_file(".epoch")
                with contextlib.suppress(OSError):
                    self._epoch.touch(0o600)
            return self._epoch

    @property
    def size(self) -> int:
        self.epoch()
        return self._entries.size

    def get(self, names: Sequence[str]) -> dict[str, tuple[torch.Tensor, Any]]:
        """Returns the tensor and the note for each name that is here.

        Writes to a tensor stay in this process.
        """
        found: dict[str, tuple[torch.Tensor, Any]] = {}
        read: dict[int, tuple[torch.Tensor, Any]] = {}  # by the note's inode, since it may have many names
        segments = []
        for folder in self._folders():
            for name in set(names) - found.keys():
                with contextlib.suppress(FileNotFoundError), open(folder / name, "rb") as file:
                    inode = os.fstat(file.fileno()).st_ino
                    if inode not in read:
                        segment, shape, dtype, note = pickle.load(file)
                        read[inode] = _map(folder / segment, shape, dtype), note
                        segments.append(segment)
                        os.utime(folder / segment)  # the segment's time is its last use by any worker
                        if folder != self._folder.path:
                            os.utime(file.fileno(), ns=(_HIT, _HIT))
                    found[name] = read[inode]
        with self._lock:
            for segment in segments:
                self._entries.hit(segment)
        return found

    def put(
        self, names: Sequence[str], tensor: torch.Tensor, note: object, epoch: Path, is_proven: bool = False
    ) -> torch.Tensor | None:
        """Returns the kept copy, or None without room for it or after a `clear` since `epoch`.

        Raises OSError.
        """
        segment = self._new_file()
        record = pickle.dumps((segment.name, tuple(tensor.shape), tensor.dtype, note))
        files = EntryFiles(
            [segment, segment.with_suffix(".note")], _in_pages(tensor.nbytes) + _in_pages(len(record))
        )
        if not tensor.numel() or epoch != self.epoch():
            return None
        kept = None
        try:
            if not self._reserve(segment.name, files, is_proven):
                return None
            _write(segment, tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            _write(files.paths[1], record)
            with self._lock:
                if segment.name in self._entries and epoch.exists() and self._link_names(files, names):
                    kept = _map(segment, tensor.shape, tensor.dtype)
        except FileNotFoundError:
            if self._folder.path.exists():  # it was evicted or cleared meanwhile
                return None
            raise
        finally:
            if kept is None:
                self._remove(segment.name, files)
        return kept

    def make_room(self, size: int) -> None:
        """Evicts until `size` bytes of shared memory are free, if that can be reached at all."""
        if 0 < size - _free_bytes() <= self.budget * self._workers:
            self._evict_until_free(size)
            if _free_bytes() < size and self._workers > 1:
                self.clear()

    def expire(self, lifetime: float) -> float:
        """Removes what nobody has used within `lifetime`, and returns the seconds until the next entry is
        due.
        """
        while True:
            with self._lock:
                oldest = self._entries.oldest()
            if oldest is None:
                return lifetime
            used_at, segment, files = oldest
            if (left := used_at + lifetime - time.time()) > 0:
                return left
            try:
                last_use = files.paths[0].stat().st_mtime  # any worker may have used it
            except FileNotFoundError:  # it has just gone
                last_use = time.time()
            if last_use + lifetime > time.time():
                with self._lock:
                    self._entries.postpone(segment, last_use)
            else:
                self._remove(segment, files)

    def take_evictions(self) -> int:
        """Returns the number of evictions since this was last called."""
        with self._lock:
            count, self._evictions_taken = self.evictions - self._evictions_taken, self.evictions
        return count

    def fits_the_budget(self, size: int, is_proven: bool) -> bool:
        return _in_pages(size) + mmap.PAGESIZE <= self._entries.room(is_proven)

    def clear(self) -> None:
        for folder in self._folders():
            _unlink(list(folder.glob("*.epoch")))  # these go first, so that no write in progress is completed
            # A new epoch may have begun meanwhile, and its file stays.
            _unlink([path for path in folder.glob("*") if path.suffix != ".epoch"])

    def close(self) -> None:
        self._folder.remove()

    def _no_entries(self) -> EvictionQueue:
        return EvictionQueue(self.budget, _take_hit_mark if self._workers > 1 else lambda files: False)

    def _folders(self) -> list[Path]:
        return self._folder.of_the_server() if self._workers > 1 else [self._folder.path]

    def _new_file(self, suffix: str = "") -> Path:
        return self._folder.path / f"{uuid.uuid4().hex}{suffix}"

    def _reserve(self, segment: str, files: EntryFiles, is_proven: bool) -> bool:
        """Evicts what is needed and adds the entry to the queue. Returns False if there is no room for it."""
        total, _, free = shutil.disk_usage(SHM)
        needed = files.size + min(total // 2, _MOST_RESERVED)
        if files.size > self._entries.room(is_proven) or free + self._entries.size < needed:
            return False
        self._evict_until_free(needed)
        if _free_bytes() < needed:  # requests in flight still hold what was evicted
            return False
        with self._lock:
            self.is_short_of_shm &= self._entries.size + files.size <= self.budget
            for path in files.paths:  # made now, so that an eviction before the write still removes them
                path.touch(0o600, exist_ok=False)
            self._entries.add(segment, files, is_proven)
        self._remove_evicted()
        return True

    def _link_names(self, files: EntryFiles, names: Sequence[str]) -> bool:
        """Links the note under each name, and returns whether any was free. A taken name keeps its entry."""
        for path in (self._folder.path / name for name in names):
            with contextlib.suppress(FileExistsError):
                os.link(files.paths[1], path)
                files.paths.append(path)
        return len(files.paths) > 2

    def _evict_until_free(self, size: int) -> None:
        while _free_bytes() < size:
            with self._lock:
                if not self._entries.size:
                    return
                self._entries.evict()
                self.is_short_of_shm = True
            self._remove_evicted()

    def _remove_evicted(self) -> None:
        with self._removal_lock:
            with self._lock:
                evicted, self._entries.evicted = self._entries.evicted, []
                self.evictions += len(evicted)
            for files in evicted:
                _unlink_entry(files)

    def _remove(self, segment: str, files: EntryFiles) -> None:
        with self._removal_lock:
            with self._lock:
                self._entries.forget(segment)
            _unlink_entry(files)


def _take_hit_mark(files: EntryFiles) -> bool:
    """Returns whether another worker has used the entry since this was last called."""
    with contextlib.suppress(FileNotFoundError):  # it has been cleared
        if files.paths[1].stat().st_mtime_ns == _HIT:
            os.utime(files.paths[1])
            return True
    return False


def _free_bytes() -> int:
    return shutil.disk_usage(SHM).free


def _in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _write(path: Path, data: bytes | memoryview) -> None:
    """Fills a reserved file. Raises FileNotFoundError if that has been evicted."""
    with open(path, "r+b") as file:
        file.write(data)


def _unlink_entry(files: EntryFiles) -> None:
    _unlink(files.paths[::-1])  # the names go first, so that no reader finds a note without its segment


def _unlink(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


@torch.inference_mode(False)  # a tensor that is made in that mode does not count writes to it
def _map(path: Path, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    try:  # unlike Python's mmap, this keeps no descriptor
        flat = torch.from_file(
            str(path), shared=False, size=torch.Size(shape).numel(), dtype=dtype, device="cpu"
        )
    except RuntimeError as error:
        raise FileNotFoundError(path) from error
    tensor = flat.view(*shape)
    _segments[tensor] = path
    return tensor
