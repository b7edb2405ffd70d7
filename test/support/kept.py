"""Looks at a server's media cache from outside."""

import os
import re
import signal
from pathlib import Path

from sglang_vl_fastpath.testing import answers
from support.servers import requests_for

# Each process prints when it decodes, hashes or copies media.
WATCH = """
import os, threading
from pathlib import Path
from PIL import Image
from sglang.srt.managers import mm_schedule
from sglang.srt.utils.video_decoder import VideoDecoderWrapper

def watch(owner, name, label, counts=lambda *args: True):
    original = getattr(owner, name)
    def watched(*args, **kwargs):
        if counts(*args):
            os.write(2, f"WORK {label}\\n".encode())
        return original(*args, **kwargs)
    setattr(owner, name, watched)

watch(Image, "open", "decode")
watch(VideoDecoderWrapper, "__init__", "decode")
watch(mm_schedule.MultimodalDataItem, "set_pad_value", "hash", lambda item: item.pad_value is None)
is_off_the_loop = lambda: threading.current_thread() is not threading.main_thread()
watch(Path, "glob", "clear", lambda _, pattern: pattern == "*.epoch" and is_off_the_loop())
"""


def shm_of(megabytes):
    """The start of a command that gets a /dev/shm of its own."""
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && exec "$@"'
    return "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, "sh"


def folders_of(server):
    root = Path(f"/proc/{server.process.pid}/root/dev/shm")
    return list(root.glob(f"sglang_vl_fastpath-*-{server.process.pid}-*"))


def kept_bytes(server):
    files = [file.stat() for folder in folders_of(server) for file in folder.iterdir()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def folders_before_and_after_a_stop(server):
    folders = [Path("/dev/shm", folder.name) for folder in folders_of(server)]
    os.kill(server.process.pid, signal.SIGTERM)
    server.process.wait(120)
    return len(folders), sum(folder.exists() for folder in folders)


def work_during(server, action):
    start = len(server.log())
    return action(), re.findall(r"WORK (\w+)", server.log()[start:])


def conversation(server, family, **fields):
    """New questions on the same media, and what the prefix cache served of each."""
    replies = []
    for name, question in zip(["both", "images", "video"] * 2, "abcdef"):
        body = requests_for(family)[name]
        reply = server.post("/generate", body | {"text": body["text"] + question} | fields).json()
        replies.append((answers.logprobs(reply), reply["meta_info"]["cached_tokens"]))
    return replies
