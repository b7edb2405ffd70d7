"""The test platform's attention against SGLang's `torch_native`."""

import torch
from parameterized import parameterized

from sglang_vl_fastpath.testing import parts
from support import TestCase


class TestAttention(TestCase):
    @parameterized.expand([(torch.float32, 4, 1e-5), (torch.float32, 2, 1e-5), (torch.bfloat16, 4, 0.02)])
    def test_it_equals_torch_native(self, dtype, key_heads, tolerance):
        parts.publish()
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        prefix, new = torch.tensor([0, 700, 3, 40]), torch.tensor([90, 130, 1, 600])
        query = torch.randn(int(new.sum()), 4, 32, dtype=dtype)
        keys, values = torch.randn(2, 4000, key_heads, 32, dtype=dtype)
        where = (
            torch.randperm(4000).view(4, 1000),
            torch.tensor([2, 0, 3, 1]),
            prefix + new,
            prefix,
            new,
            None,
        )
        options = {"scaling": 0.3, "enable_gqa": key_heads < 4, "causal": True, "sliding_window_size": None}

        ours = TorchNativeAttnBackend.__new__(TorchNativeAttnBackend)._run_sdpa_forward_extend
        found, expected = (
            run(query, torch.empty_like(query), keys, values, *where, **options)
            for run in (ours, ours.__wrapped__)
        )
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        self.assertFalse(found.equal(expected), "the platform's own code did not run")
