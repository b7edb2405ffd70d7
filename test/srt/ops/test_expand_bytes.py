from itertools import product

import torch
from parameterized import parameterized

from sglang_vl_fastpath.ops import byte_tables, patchify
from sglang_vl_fastpath.ops.expand import expand_bytes
from sglang_vl_fastpath.testing.compare import assert_identical
from support import DEVICES, DTYPES, TestCase

SAME = torch.arange(256, dtype=torch.uint8).repeat(3, 1)


class TestExpandBytes(TestCase):
    @parameterized.expand(product(DEVICES, DTYPES, (1, 4)))
    def test_it_finishes_what_patchify_began(self, device, dtype, count):
        self.need(device)
        table = torch.randn(3, 256).to(dtype)
        clips = [torch.randint(256, (count, 3, *size), dtype=torch.uint8) for size in ((28, 56), (420, 336))]
        repeats = 2 if count == 1 else 1
        patches = [patchify(clip, SAME, 14, 2, 2 // repeats).to(device) for clip in clips]
        self.assertEqual(sum(one.nbytes for one in patches), sum(clip.nbytes for clip in clips))
        received = byte_tables.unpack(byte_tables.Table(table, repeats).pack(), torch.device(device))
        expected = torch.cat([patchify(clip, table, 14, 2, 2) for clip in clips])
        assert_identical(expand_bytes(patches, *received).cpu(), expected)

    @parameterized.expand([((4, 9), torch.int8, 256), ((4, 8), torch.uint8, 256), ((4, 9), torch.uint8, 255)])
    def test_bad_arguments(self, shape, dtype, entries):
        self.assertRaises(
            ValueError, expand_bytes, [torch.zeros(shape, dtype=dtype)], torch.zeros(3, entries)
        )
