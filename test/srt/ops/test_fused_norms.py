from itertools import product
from unittest import mock

import torch
from parameterized import parameterized
from torch import nn

from sglang_vl_fastpath.layers import FusedAddLayerNorm, FusedAddRMSNorm, fused_norms
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical, distance
from support import DEVICES, DTYPES, TestCase, needs_sglang, report_times

PAIRS = {"rms": (FusedAddRMSNorm, nn.RMSNorm), "layer": (FusedAddLayerNorm, nn.LayerNorm)}


def built(kind, device="cpu", dtype=torch.float32, width=1280, rows=(3, 11), **options):
    """Ours, torch's with the same weights, and two inputs."""
    where = {"device": device, "dtype": dtype}
    fused, plain = PAIRS[kind][0](width, 1e-5, **options, **where), PAIRS[kind][1](width, 1e-5, **where)
    plain.load_state_dict({name: torch.randn(width) for name in plain.state_dict()})
    fused.load_state_dict(plain.state_dict())
    return fused, plain, *(torch.randn(*rows, width).to(**where) for _ in range(2))


class TestFusedNorms(TestCase):
    def assert_near(self, found, expected):
        self.assertEqual(
            (found.dtype, found.shape, found.device), (expected.dtype, expected.shape, expected.device)
        )
        self.assertLess(distance(found, expected), max(1e-5, 2 * torch.finfo(found.dtype).eps))

    def check(self, fused, plain, x, residual):
        """Whether our kernel ran."""
        total = x + residual
        with mock.patch.object(fused_norms, "with_our_kernel", wraps=fused_norms.with_our_kernel) as kernel:
            before = x.clone()
            self.assert_near(fused(x), plain(x))
            assert_identical(x, before)
            normed, summed = fused(x, residual)
        self.assert_near(normed, plain(total))
        self.assert_near(summed, total)
        return kernel.call_count == 2

    @parameterized.expand(product(PAIRS, DEVICES, DTYPES, (False, True)))
    def test_parity(self, kind, device, dtype, triton):
        self.need(device)
        self.assertEqual(self.check(*built(kind, device, dtype, triton=triton)), device == "cpu" or triton)

    @parameterized.expand(PAIRS)
    def test_what_no_kernel_takes(self, kind):
        fused, plain, x, residual = built(kind)
        self.assertFalse(self.check(fused, plain, x.transpose(0, 1), residual.transpose(0, 1)))
        self.assertFalse(self.check(fused, plain, x, residual[:1]))
        self.assertFalse(self.check(fused, plain, x, x))
        self.assertFalse(self.check(*built(kind, dtype=torch.float64)))
        self.assertRaises(RuntimeError, fused, x[..., :8].contiguous())

    @parameterized.expand(PAIRS)
    def test_gradients(self, kind):
        fused, plain, x, residual = built(kind)
        with torch.enable_grad():
            fused(x, residual)[0].square().sum().backward()
            plain(x + residual).square().sum().backward()
        assert_identical(fused.weight.grad, plain.weight.grad)

    @parameterized.expand(product(PAIRS, DEVICES))
    def test_time(self, kind, device):
        self.need(device)
        fused, plain, x, residual = built(kind, device, torch.bfloat16, rows=(4096,))
        self.check(fused, plain, x, residual)
        report_times(
            f"{type(fused).__name__}, {device}", lambda: plain(x + residual), lambda: fused(x, residual)
        )

    @needs_sglang
    def test_it_returns_what_sglangs_rms_norm_does(self):
        parts.publish()
        from sglang.srt.layers.layernorm import RMSNorm

        fused, _, x, residual = built("rms", "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)
        with x.device:
            stock = RMSNorm(1280, 1e-5, weight_dtype=x.dtype)
        stock.load_state_dict(fused.state_dict())
        self.assert_near(fused(x), stock(x))
        for pair in zip(fused(x.clone(), residual.clone()), stock(x, residual), strict=True):
            self.assert_near(*pair)
