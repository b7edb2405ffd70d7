"""Makes segments of shared memory: from bytes, or as another name for a file that is there already."""

import os
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

SHM = Path("/dev/shm")


def write_segment(name: str, data: memoryview) -> None:
    """Through a mapping, every page would be zeroed and then faulted in. A full /dev/shm is an OSError."""
    segment = SharedMemory(name, create=True, size=len(data))
    try:
        while data:
            data = data[os.write(segment._fd, data) :]  # type: ignore[attr-defined]
    except BaseException:
        segment.unlink()
        raise
    finally:
        segment.close()


def link_segment(name: str, file: Path) -> None:
    """Touches none of the file's pages. Like any segment, the name goes with this process at the latest."""
    os.link(file, SHM / name)
    resource_tracker.register(f"/{name}", "shared_memory")
