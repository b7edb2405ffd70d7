"""Makes segments of shared memory: from bytes, or as another name for a file that is there already."""

import os
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from sglang_vl_fastpath.processor.cache import reaper
from sglang_vl_fastpath.processor.cache.reaper import SHM


def segment_name(make_shm_name: Callable[[str], str]) -> str:
    """Returns a name in SGLang's own form. The reaper removes it even if no scheduler ever takes it."""
    return make_shm_name(f"mm-{reaper.tag()}")


def write_segment(name: str, data: memoryview) -> None:
    """Writes a new segment, or raises OSError.

    Through a mapping, each page would be zeroed and faulted in.
    """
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
    """Gives a file a second name as a segment, without touching its pages."""
    os.link(file, SHM / name)
    resource_tracker.register(f"/{name}", "shared_memory")
