"""`add_rms_norm` and `add_layer_norm`."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops import add_norm, threads
from sglang_vl_fastpath.ops.kernel import Kernel
from sglang_vl_fastpath.testing import parts, reference
from sglang_vl_fastpath.testing.compare import assert_identical, assert_within_rounding
from support import DEVICES, DTYPES, TestCase, needs_sglang, report_times

OPS = ["add_rms_norm", "add_layer_norm"]


def inputs(name, rows, width, dtype=torch.bfloat16, device="cpu"):
    shapes = [(rows, width)] * 2 + [(width,)] * (1 + (name == "add_layer_norm"))
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def check(name, tensors):
    plain = getattr(reference, name)
    expected, in_float32 = plain(*tensors), plain(*(tensor.float() for tensor in tensors))
    normed, total = getattr(ops, name)(*tensors)
    assert normed is tensors[0] and total is tensors[1]
    assert_identical(total, expected[1])
    assert_within_rounding(normed, expected[0], in_float32[0])


class TestAddNorm(TestCase):
    @parameterized.expand(product(OPS, DEVICES, DTYPES))
    def test_parity(self, name, device, dtype):
        self.need(device)
        for rows, width in ((64, 7), (9, 1152), (1031, 1280), (5, 1536)):
            tensors = inputs(name, rows, width, dtype, device)
            check(name, tensors)
            kernel, variant = add_norm.kernel_for(tensors[2], *[name == "add_layer_norm"] * 2)
            self.assertTrue(kernel.is_built(*variant))

    @parameterized.expand(product(OPS, DEVICES))
    def test_time(self, name, device):
        self.need(device)
        tensors = inputs(name, 8192, 1280, device=device)
        check(name, tensors)
        report_times(
            f"{name} on {device}",
            lambda: getattr(reference, name)(*tensors),
            lambda: getattr(ops, name)(*tensors),
        )

    @parameterized.expand(product(OPS, DEVICES))
    def test_without_a_residual_x_is_kept(self, name, device):
        self.need(device)
        x, _, *parameters = inputs(name, 33, 100, torch.float32, device)
        before = x.clone()
        normed, residual = getattr(ops, name)(x, None, *parameters)
        self.assertIs(residual, x)
        assert_identical(x, before)
        torch.testing.assert_close(normed, getattr(reference, name)(x, 0, *parameters)[0])

    @parameterized.expand(product(OPS, DEVICES))
    def test_float16_near_overflow(self, name, device):
        self.need(device)
        x, residual, *parameters = inputs(name, 16, 1280, torch.float16, device)
        check(name, [(x * 1e4).clamp(-3e4, 3e4), (residual * 1e4).clamp(-3.5e4, 3.5e4), *parameters])

    @parameterized.expand(DEVICES)
    def test_layer_norm_with_a_large_mean(self, device):
        self.need(device)
        x, residual, weight, bias = inputs("add_layer_norm", 8, 1152, torch.float32, device)
        expected = reference.add_layer_norm(*(t.double() for t in (x + 1e3, residual, weight, bias)))[0]
        found = ops.add_layer_norm(x + 1e3, residual, weight, bias)[0]
        torch.testing.assert_close(found.double(), expected, atol=2e-3, rtol=0)

    @parameterized.expand(product(OPS, DTYPES))
    def test_nan_and_infinity_spread_as_in_torch(self, name, dtype):
        x, residual, *parameters = inputs(name, 4, 64, dtype)
        x[0, 3], x[1, 5] = torch.nan, torch.inf
        x[2].view(torch.uint8)[:4] = 255  # the NaN that is likeliest to round into something else
        expected = getattr(reference, name)(x, residual, *parameters)
        for found, wanted in zip(getattr(ops, name)(x, residual, *parameters), expected):
            assert_identical(found.isnan(), wanted.isnan())

    def test_no_rows(self):
        self.assertEqual(ops.add_rms_norm(*inputs("add_rms_norm", 0, 8))[0].shape, (0, 8))

    @parameterized.expand(
        [
            ("strided x", lambda x, r, w: (x.T, r, w)),
            ("broadcast residual", lambda x, r, w: (x, r[:1].expand_as(x), w)),
            ("short residual", lambda x, r, w: (x, r[:4], w)),
            ("short weight", lambda x, r, w: (x, r, w[:4])),
            ("wider type", lambda x, r, w: (x, r, w.float())),
            ("float64", lambda x, r, w: (x.double(), r.double(), w.double())),
            ("other device", lambda x, r, w: (x, r.to("meta"), w)),
            ("overlap", lambda x, r, w: (x[1:], x[:-1], w)),
            ("weight in x", lambda x, r, w: (x, r, x[3])),
            ("weight in the residual", lambda x, r, w: (x, r, r[0])),
        ]
    )
    def test_bad_tensors_are_refused_untouched(self, _, spoil):
        tensors = inputs("add_rms_norm", 8, 8)
        before = [tensor.clone() for tensor in tensors]
        self.assertRaises(ValueError, ops.add_rms_norm, *spoil(*tensors))
        assert_identical(tensors, before)

    @parameterized.expand(OPS)
    def test_plain_torch_serves_when_the_kernel_cannot_be_built(self, name):
        with (
            mock.patch.object(add_norm, "_CPU", Kernel("missing")),
            self.assertLogs("sglang_vl_fastpath", "WARNING"),
        ):
            check(name, inputs(name, 40, 96))

    @parameterized.expand([(dtype,) for dtype in DTYPES])
    @needs_sglang
    def test_against_stock(self, dtype):
        parts.publish()
        from sglang.srt.layers.layernorm import RMSNorm

        x, residual, weight = inputs("add_rms_norm", 300, 1280, dtype)
        stock = RMSNorm(1280)
        stock.weight.data = weight
        expected, in_float32 = (
            stock.forward_native(x, residual),
            stock.forward_native(x.float(), residual.float()),
        )
        normed, total = ops.add_rms_norm(x, residual, weight)
        assert_identical(total, expected[1])
        assert_within_rounding(normed, expected[0], in_float32[0])


class TestThreads(TestCase):
    def test_callers_in_several_threads(self):
        batches = [inputs("add_rms_norm", 2048, 1280) for _ in range(8)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda tensors: check("add_rms_norm", tensors), batches))

    @parameterized.expand([(1,), (3,)])
    def test_every_item_once_within_the_thread_count(self, count):
        seen = []

        def work(start, stop):
            threading.Event().wait(0.002)
            seen.append((threading.get_ident(), range(start, stop)))

        with mock.patch("torch.get_num_threads", return_value=count):
            threads.split(work, 1001, 1 << 30)
        self.assertEqual(sorted(item for _, items in seen for item in items), list(range(1001)))
        self.assertLessEqual(len({thread for thread, _ in seen}), count)

    def test_a_forked_child_can_run_the_kernel(self):
        tensors = inputs("add_rms_norm", 2048, 1280)
        ops.add_rms_norm(*tensors)
        child = multiprocessing.get_context("fork").Process(target=ops.add_rms_norm, args=tensors)
        child.start()
        self.addCleanup(child.kill)
        child.join(60)
        self.assertEqual(child.exitcode, 0)
