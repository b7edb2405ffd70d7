from itertools import product
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops import pixels as module
from sglang_vl_fastpath.ops.kernel import Kernel
from sglang_vl_fastpath.testing import reference
from sglang_vl_fastpath.testing.compare import assert_identical
from support import DTYPES, TestCase, needs_sglang, report_times

TABLE = reference.normalization_table(torch.float32)


def frames(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


class TestPatchify(TestCase):
    def check(self, pixels, patch, merge, temporal, dtype=torch.bfloat16):
        found = ops.patchify(pixels, TABLE.to(dtype), patch, merge, temporal)
        assert_identical(found, reference.patchify(pixels, patch, merge, temporal, dtype))

    @parameterized.expand(product(DTYPES, (14, 16)))
    def test_parity(self, dtype, patch):
        for count, merge, temporal in product((1, 2, 5), (1, 2, 3), (1, 2, 3)):
            self.check(frames(count, 3, 2 * patch * merge, 3 * patch * merge), patch, merge, temporal, dtype)
        self.assertTrue(module.CPU_KERNEL.is_built(dtype.itemsize, patch))

    def test_any_strides(self):
        self.check(frames(3, 56, 84, 4).permute(0, 3, 1, 2)[:, :3], 14, 2, 2)
        self.check(frames(6, 3, 112, 90)[::2, :, ::2, 3:87], 14, 2, 2)
        self.check(frames(1, 1, 28, 28).expand(3, 3, -1, -1), 14, 2, 2)

    def test_time(self):
        pixels, table = frames(1, 3, 1092, 1932), TABLE.bfloat16()
        self.check(pixels, 14, 2, 2)
        report_times(
            "1080p",
            lambda: reference.patchify(pixels, 14, 2, 2, table.dtype),
            lambda: ops.patchify(pixels, table, 14, 2, 2),
        )

    def test_plain_torch_serves_when_the_kernel_cannot_be_built(self):
        with (
            mock.patch.object(module, "CPU_KERNEL", Kernel("missing")),
            self.assertLogs("sglang_vl_fastpath", "WARNING"),
        ):
            self.check(frames(3, 3, 56, 84), 14, 2, 2)

    @parameterized.expand(
        [
            (frames(1, 3, 28, 28).float(), TABLE, None),
            (frames(1, 1, 28, 28), TABLE, None),
            (frames(1, 3, 28, 42), TABLE, None),
            (frames(0, 3, 28, 28), TABLE, None),
            (frames(1, 3, 28, 28), TABLE[:2], None),
            (frames(1, 3, 28, 28), TABLE.T.contiguous().T, None),
            (frames(1, 3, 28, 28), TABLE, torch.empty(3, 1176)),
            (frames(1, 3, 28, 28), TABLE, torch.empty(4, 1176).half()),
            (frames(1, 3, 28, 28), TABLE, torch.empty(1176, 4).T),
        ]
    )
    def test_bad_tensors(self, pixels, table, out):
        self.assertRaises(ValueError, ops.patchify, pixels, table, 14, 2, 2, out)

    @needs_sglang
    def test_against_stock(self):
        from transformers import Qwen2VLVideoProcessor

        pixels = frames(5, 3, 56, 84)
        stock = Qwen2VLVideoProcessor().patchify(reference.normalize(pixels)[None], 14, 2, 2)[0][0]
        assert_identical(ops.patchify(pixels, TABLE, 14, 2, 2), stock)
