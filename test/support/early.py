"""Requests whose media is long enough for an early prefill, and ways to hold a step of it back."""

import contextlib
import functools
import time
from pathlib import Path

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture

# While the file HOLD exists, the decoding of a clip's last stretch waits. It then fails if FAIL exists.
HOLDING = """
import os, time, wrapt

def hold(module):
    decode = module.StretchDecoder.decode_next

    def held(self):
        while len(self._remaining) == 1 and os.path.exists({folder!r} + "/HOLD"):
            time.sleep(0.01)
        if len(self._remaining) == 1 and os.path.exists({folder!r} + "/FAIL"):
            raise ValueError("The video is damaged near its end.")
        return decode(self)

    module.StretchDecoder.decode_next = held

wrapt.register_post_import_hook(hold, "sglang_vl_fastpath.processor.video.decode")
"""
# While the file STALL exists, Qwen3-VL's tower waits.
STALLING = """
import torch

def stall(module, args):
    if type(module).__name__ == "Qwen3VLMoeVisionModel" and os.path.exists({folder!r} + "/STALL"):
        os.write(2, b"The tower stalls.\\n")
        while os.path.exists({folder!r} + "/STALL"):
            time.sleep(0.01)

torch.nn.modules.module.register_module_forward_pre_hook(stall)
"""


@functools.cache
def long_clip(seed=0):
    """It has 16 time steps of about 140 tokens, and B-frames that are not sampled."""
    return mp4_clip(384, 288, 16 * 8, fps=8, seed=seed)


@functools.cache
def pages(count=8):
    return [encode_image(picture(640, 512, seed)) for seed in range(count)]


def body(family, images=(), videos=(), **fields):
    return answers.request(FAMILIES[family], images, videos) | fields


@contextlib.contextmanager
def flag(folder, name):
    Path(folder, name).touch()
    try:
        yield
    finally:
        Path(folder, name).unlink()


def wait_until(condition, server):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise server.error("the condition never held")
        time.sleep(0.05)
