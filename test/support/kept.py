"""Looks at a server's media cache from outside."""

import os
import signal
from pathlib import Path


def folders_of(server):
    root = Path(f"/proc/{server.process.pid}/root/dev/shm")
    return list(root.glob(f"sglang_vl_fastpath-*-{server.process.pid}-*"))


def kept_bytes(server):
    files = [file.stat() for folder in folders_of(server) for file in folder.iterdir()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def flush(server):
    server.post("/flush_cache?timeout=60").raise_for_status()


def folders_before_and_after_a_stop(server):
    folders = [Path("/dev/shm", folder.name) for folder in folders_of(server)]
    os.kill(server.process.pid, signal.SIGTERM)
    server.process.wait(120)
    return len(folders), sum(folder.exists() for folder in folders)
