"""An animated WebP as a video. FFmpeg cannot decode one, and Pillow can."""

import io
import math
import struct
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
import torch
from PIL import Image

from sglang_vl_fastpath.processor import backgrounds
from sglang_vl_fastpath.processor.video.in_order import Source, head_of

_ANIMATED = 0b10
_MOST_PIXELS = 1 << 30  # as in 500 frames of 1080p
_SHORTEST, _USUAL = (
    10,
    100,
)  # milliseconds. A browser shows a frame of the first length or less for the second


def is_animated(source: Source) -> bool:
    head = head_of(source)
    return head[:4] + head[8:16] == b"RIFFWEBPVP8X" and len(head) > 20 and bool(head[20] & _ANIMATED)


class Animation:
    """Gives frames as (height, width, 3), by their numbers, which should ascend."""

    def __init__(self, content: bytes, between_frames: Callable[[], None]) -> None:
        self._image, self._between_frames = Image.open(io.BytesIO(content)), between_frames
        self.sides = self._image.height, self._image.width
        *self.times, self.seconds = (time / 1000 for time in accumulate(_durations(content), initial=0))

    @property
    def is_too_large(self) -> bool:
        """Every frame is drawn at the full size, also one that takes a few bytes and is not sampled."""
        return len(self.times) * math.prod(self.sides) > _MOST_PIXELS

    def __getitem__(self, number: int) -> torch.Tensor:
        for step in (*range(self._image.tell(), number), number):  # each is drawn over the one before
            self._between_frames()
            self._image.seek(step)
            self._image.load()
        page = backgrounds.laid_on_a_page(self._image, False) or self._image.convert("RGB")
        return torch.from_numpy(np.array(page))


def _durations(content: bytes) -> Iterator[int]:
    """Pillow would decode every frame to tell these."""
    at = 12
    while at + 24 <= len(content):
        name, size = struct.unpack_from("<4sI", content, at)
        if name == b"ANMF":
            duration = int.from_bytes(content[at + 20 : at + 23], "little")
            yield duration if duration > _SHORTEST else _USUAL
        at += 8 + size + size % 2
