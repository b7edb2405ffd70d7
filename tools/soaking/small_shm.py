"""Gives a command a small /dev/shm of its own, as Docker does. The machine's /dev/shm stays as it is."""

import subprocess
from collections.abc import Sequence

_UNSHARE = ("unshare", "--user", "--map-root-user", "--mount", "--propagation", "private")
_MOUNT_AND_RUN = 'mount -t tmpfs -o "size=$0m" tmpfs /dev/shm && exec "$@"'


def with_small_shm(mib: int, command: Sequence[str]) -> list[str]:
    """The command line that runs `command` so. It is an OSError if this machine does not allow it."""
    prefix = [*_UNSHARE, "sh", "-c", _MOUNT_AND_RUN, str(mib)]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True, text=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise OSError(
            "a /dev/shm of its own needs util-linux's unshare and a kernel that allows user namespaces: "
            f"{str(getattr(error, 'stderr', error)).strip()}. "
            f"Start a container with --shm-size {mib}m instead."
        ) from None
    return [*prefix, *command]
