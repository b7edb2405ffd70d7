"""What turns, mirrors and stretches media does so on the card too."""

import io

import pytest
from parameterized import parameterized
from PIL import Image, ImageOps

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image
from support import needs_gpu, needs_sglang
from support.faults import serving
from support.looks import (
    ShownTestCase,
    exif,
    ffmpeg,
    needs_ffmpeg,
    quarters,
    shown_by_ffmpeg,
    with_the_matrix,
)


@needs_gpu
@needs_sglang
@pytest.mark.any_card
class TestAsShown(ShownTestCase):
    @parameterized.expand(TOWERS[1:])
    def test_photos_and_a_fax(self, family):
        with serving(family, "on") as processor:
            for orientation in range(1, 9):
                sound = encode_image(quarters(), exif=exif(orientation, (296, 3, 1, b"\2")))
                for photo in (sound, encode_image(quarters(), exif=exif(orientation))):
                    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(sound)))
                    self.assert_shown(processor, processor.prepared([photo]), expected)
            for form in ("JPEG", "PNG", "TIFF"):
                fax = encode_image(quarters(432, 288), form, dpi=(204, 98))
                self.assert_shown(processor, processor.prepared([fax]), quarters(432, 600))

    @parameterized.expand(TOWERS[1:])
    @needs_ffmpeg
    def test_a_mirrored_and_stretched_video(self, family):
        raw = "-f rawvideo -pix_fmt rgb24 -s 320x240 -r 2"
        clip = ffmpeg(quarters().tobytes() * 4, "-pix_fmt yuv420p -vf setsar=3/2", ".mp4", raw)
        with serving(family, "on") as processor:
            for one in (with_the_matrix(clip, matrix) for matrix in ((-1, 0, 0, 1), (0, 1, 1, 0))):
                self.assert_shown(processor, processor.prepared(videos=[one]), shown_by_ffmpeg(one))
            self.assertLessEqual({"mirrored_videos", "pixel_shape", "byte_pixels"}, parts.used())
