"""A process's peak memory, from the kernel's own record, and the memory in use on the GPUs."""

import contextlib
import re
from pathlib import Path

import torch


def restart_peak(pid: int) -> float:
    """Forget the peak so far, and return the resident MiB."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return _mib(pid, "VmRSS")


def peak(pid: int) -> float:
    return _mib(pid, "VmHWM")


def on_the_cards() -> float | None:
    """The MiB that all processes hold. The allocator keeps what it has used, so this is near the peak."""
    if not torch.cuda.is_available():
        return None
    try:  # this asks the driver's management library, and so takes no memory on the cards itself
        return sum(map(torch.cuda.device_memory_used, range(torch.cuda.device_count()))) / 2**20
    except Exception:  # that library may be absent, and has errors of its own
        return None


def _mib(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0
