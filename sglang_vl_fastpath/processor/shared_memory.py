"""Makes segments of shared memory: from bytes, or as another name for a file that is there already."""

import os
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from sglang_vl_fastpath.processor import reaper
from sglang_vl_fastpath.processor.reaper import SHM


def segment_name(make_shm_name: Callable[[str], str]) -> str:
    """In SGLang's own form, and removed with this process even if no scheduler ever takes it."""
    return make_shm_name(f"mm-{reaper.tag()}")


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
