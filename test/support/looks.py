"""What the model is shown of a picture, and what the `ffmpeg` program shows."""

import io
import os
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
from PIL import Image

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import family_named
from support.fixes import FixTestCase

needs_ffmpeg = unittest.skipUnless(
    shutil.which("ffmpeg") or os.environ.get("FASTPATH_TESTS_NEED_PROGRAMS"),
    "needs ffmpeg, which .ci/run installs",
)


def quarters(width=320, height=240):
    """Red and green above blue and white."""
    colours = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (200, 200, 200)]], np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def first_frame(processor, result):
    """The pixels that reach the model, from 0 to 255."""
    [(_, h, w)], side = parts.grids(result), family_named(processor.family.name).patch_size
    rows = result["items"][0]["feature"][: h * w].cpu().float().view(h // 2, w // 2, 2, 2, 3, 2, side, side)
    values = rows[:, :, :, :, :, 0].permute(0, 2, 5, 1, 3, 6, 4).reshape(h * side, w * side, 3).numpy()
    settings = processor.sglang._processor.image_processor
    return (values * np.array(settings.image_std) + np.array(settings.image_mean)) * 255


def layout_of(pixels):
    """The first letters of the four quarters' colours, in reading order."""
    height, width, _ = (pixels := np.asarray(pixels)).shape
    colours = [pixels[y * height // 4, x * width // 4, :3] for y in (1, 3) for x in (1, 3)]
    return "".join("W" if one.min() > 130 else "RGB"[one.argmax()] for one in colours)


def ffmpeg(content, options, suffix, before=""):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "in")).write_bytes(content)
        target = Path(folder, f"out{suffix}")
        command = [
            "ffmpeg",
            "-v",
            "fatal",
            *before.split(),
            "-i",
            source,
            "-threads",
            "1",
            *options.split(),
            target,
        ]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
        return target.read_bytes()


def shown_by_ffmpeg(clip):
    """Its first frame, with square pixels."""
    return Image.open(io.BytesIO(ffmpeg(clip, "-frames:v 1 -vf scale=iw*sar:ih", ".png"))).convert("RGB")


def with_the_matrix(clip, matrix):
    a, b, c, d = (value << 16 for value in matrix)
    at = clip.rindex(b"tkhd") + 44
    return clip[:at] + struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30) + clip[at + 36 :]


def exif(orientation, other=(282, 2, 3, b"72")):
    """By default with a resolution that is text, and should be a number."""
    tags = [(274, 3, 1, struct.pack("<H", orientation)), other]
    return b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)


class ShownTestCase(FixTestCase):
    def assert_shown(self, processor, result, expected):
        found = first_frame(processor, result)
        self.assertEqual(layout_of(found), layout_of(expected))
        self.assertAlmostEqual(
            found.shape[1] / found.shape[0] * expected.height / expected.width, 1, delta=0.11
        )
