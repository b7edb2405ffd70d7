"""What a server holds during the soak: memory, descriptors, and files in /dev/shm."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

SHM = Path("/dev/shm")


def resident_mib(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 2**20


def open_descriptors(processes: Iterable[psutil.Process]) -> int:
    return sum(process.num_fds() for process in processes)


def segments_in_flight(processes: Iterable[psutil.Process]) -> int:
    """Features that were sent to a scheduler and not yet taken. One that links to a kept file pins it."""
    return sum(len(list(SHM.glob(f"sgl_shm_mm_{process.pid}_*"))) for process in processes)


def kept_files(server_pid: int, shm: Path = SHM) -> dict[Path, int]:
    """The media cache's file sizes. All are listed first, so an evicted file and its heir never add up."""
    files: list[Path] = []
    for folder in shm.glob("sglang_vl_fastpath-*"):
        if folder.name.split("-")[2:3] == [str(server_pid)]:
            with contextlib.suppress(FileNotFoundError):
                files += folder.iterdir()
    sizes = {}
    inodes = set()
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            stat = file.stat()
            sizes[file] = 0 if stat.st_ino in inodes else stat.st_size  # a note is linked under each name
            inodes.add(stat.st_ino)
    return sizes


@dataclass
class Usage:
    memory: list[float] = field(default_factory=list)  # MiB, after every tenth reply
    descriptors: list[int] = field(default_factory=list)  # at rest, after each half of the run
    stranded_segments: int = 0  # at rest, at the end
    most_kept: int = 0  # bytes
    evictions: int = 0  # at least: a file may come and go between two looks
    _kept: set[Path] = field(default_factory=set)

    def note_kept(self, files: dict[Path, int]) -> None:
        self.most_kept = max(self.most_kept, sum(files.values()))
        self.evictions += len(self._kept - files.keys())
        self._kept = set(files)

    @property
    def memory_growth(self) -> float:
        """From the third quarter of the run to the fourth; a server grows fastest in the first half."""
        *_, third, fourth = np.array_split(self.memory, 4)
        return float(np.median(fourth) - np.median(third))

    @property
    def descriptor_growth(self) -> int:
        return self.descriptors[-1] - self.descriptors[0]
