"""A process's peak memory, from the kernel's own record."""

import contextlib
import re
from pathlib import Path


def restart_peak(pid: int) -> float:
    """Forget the peak so far, and return the resident MiB."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return _mib(pid, "VmRSS")


def peak(pid: int) -> float:
    return _mib(pid, "VmHWM")


def _mib(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0
