"""How much memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")
_GROUPS = Path("/proc/self/cgroup")


def memory_limit() -> int:
    """The host's memory, or less if this process's cgroup or one above it has a limit."""
    limits = [file.read_text().strip() for file in _limit_files() if os.access(file, os.R_OK)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _limit_files() -> Iterator[Path]:
    lines = [line.split(":", 2) for line in _GROUPS.read_text().splitlines()] if _GROUPS.exists() else []
    groups = {controller: group for _, controllers, group in lines for controller in controllers.split(",")}
    # Version 2 names no controller.
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        root, steps = _MOUNT / controller, Path(groups.get(controller, "/")).parts[1:]
        # A container may have only its own part of the tree mounted, so the first steps may be missing.
        inside = next(steps[n:] for n in range(len(steps) + 1) if n == len(steps) or _exists(root, steps[n:]))
        yield from (root.joinpath(*inside[:depth], name) for depth in range(len(inside) + 1))


def _exists(root: Path, steps: tuple[str, ...]) -> bool:
    return ".." not in steps and os.path.isdir(root.joinpath(*steps))
