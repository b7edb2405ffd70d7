"""Reads an animated WebP as a video. FFmpeg cannot decode one, and Pillow can."""

import io
import math
import struct
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
import torch
from PIL import Image

from sglang_vl_fastpath.processor.image import alpha

_MOST_PIXELS = 1 << 30  # as in 500 frames of 1080p
# A browser shows a frame that lasts no longer than the first of these for as long as the second.
_SHORTEST_MILLISECONDS = 10
_USUAL_MILLISECONDS = 100


class Animation:
    """Returns frames as (height, width, 3), by their indices, which should ascend."""

    def __init__(self, content: bytes, between_frames: Callable[[], None]) -> None:
        self._image = Image.open(io.BytesIO(content))
        self._between_frames = between_frames
        self.size_hw = self._image.height, self._image.width
        times = [milliseconds / 1000 for milliseconds in accumulate(_durations(content), initial=0)]
        self.timestamps = times[:-1]
        self.duration = times[-1]

    @property
    def is_too_large(self) -> bool:
        """Whether drawing all frames is too much.

        Even a frame that is not sampled is drawn at the full size.
        """
        return len(self.timestamps) * math.prod(self.size_hw) > _MOST_PIXELS

    def __getitem__(self, index: int) -> torch.Tensor:
        for step in (*range(self._image.tell(), index), index):  # each frame is drawn over the one before
            self._between_frames()
            self._image.seek(step)
            self._image.load()
        page = alpha.on_a_background(self._image, stock_chooses_background=False) or self._image.convert(
            "RGB"
        )
        return torch.from_numpy(np.array(page))


def _durations(content: bytes) -> Iterator[int]:
    """Yields each frame's milliseconds from the file's chunks.

    Pillow would decode every frame to tell them.
    """
    offset = 12
    while offset + 24 <= len(content):
        name, size = struct.unpack_from("<4sI", content, offset)
        if name == b"ANMF":
            duration = int.from_bytes(content[offset + 20 : offset + 23], "little")
            yield duration if duration > _SHORTEST_MILLISECONDS else _USUAL_MILLISECONDS
        offset += 8 + size + size % 2
