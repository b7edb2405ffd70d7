import random
from unittest import mock

import torch
from parameterized import parameterized
from torch.nn.functional import interpolate

from sglang_vl_fastpath.ops import resize
from sglang_vl_fastpath.testing.compare import assert_identical
from support import TestCase, report_times


def frames(count, height, width):
    return list(torch.randint(0, 256, (count, height, width, 3), dtype=torch.uint8))


def plain(pixels, size_hw, mode):
    """What torchvision does with 8-bit frames."""
    planes = torch.stack(pixels).permute(0, 3, 1, 2).contiguous().float()
    return interpolate(planes, size_hw, mode=mode, antialias=True).clamp(0, 255).round().to(torch.uint8)


class TestResizeFrames(TestCase):
    def setUp(self):
        super().setUp()
        resize.build()

    @parameterized.expand(["bilinear", "bicubic"])
    def test_any_sizes(self, mode):
        rng = random.Random(0)
        for _ in range(150):
            height, width, *size_hw = (rng.choice([rng.randint(2, 9), rng.randint(2, 300)]) for _ in range(4))
            if rng.random() < 0.2:
                size_hw[1] = width
            self.assertTrue(resize.covers((height, width), tuple(size_hw), mode), (height, width, size_hw))
            pixels = frames(2, height, width)
            assert_identical(resize.resize_frames(pixels, tuple(size_hw), mode), plain(pixels, size_hw, mode))

    def test_a_turned_frame(self):
        pixels = [frame.transpose(0, 1).flip(0) for frame in frames(1, 40, 70)]
        assert_identical(
            resize.resize_frames(pixels, (28, 28), "bicubic"), plain(pixels, (28, 28), "bicubic")
        )

    def test_a_torch_that_rounds_otherwise_fails_the_trial(self):
        def one_bit_off(planes, *args, **kwargs):
            values = interpolate(planes, *args, **kwargs)
            return values.nextafter(values + 1) if planes.shape[1] == 3 else values

        with mock.patch.object(resize, "interpolate", one_bit_off):
            self.assertFalse(resize.covers((51, 91), (28, 28), "bicubic"))

    def test_other_frames_are_refused(self):
        for frame in (torch.zeros(4, 4, 3), torch.zeros(3, 4, 4, dtype=torch.uint8)):
            self.assertRaises(ValueError, resize.resize_frames, [frame], (2, 2), "bicubic")

    def test_720p(self):
        self.assertTrue(resize.covers((720, 1280), (320, 576), "bicubic"))
        arguments = frames(4, 720, 1280), (320, 576), "bicubic"
        assert_identical(resize.resize_frames(*arguments), plain(*arguments))
        report_times("4 frames of 720p", lambda: plain(*arguments), lambda: resize.resize_frames(*arguments))
