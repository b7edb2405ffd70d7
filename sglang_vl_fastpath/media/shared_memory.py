"""Writes bytes to a new segment of shared memory."""

import os
from multiprocessing.shared_memory import SharedMemory


def write_segment(name: str, data: memoryview) -> str:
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
    return segment.name
