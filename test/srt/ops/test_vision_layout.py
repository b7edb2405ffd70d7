import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops.cache import GeometryCache, geometry_cache
from sglang_vl_fastpath.testing import reference
from sglang_vl_fastpath.testing.compare import assert_identical
from support import DEVICES, TestCase, needs_gpu, report_times
from support.calls import TorchCalls


def random_grid(rng, merge):
    shapes = [(merge * rng.randint(1, 13), merge * rng.randint(1, 13)) for _ in range(3)]
    return [(rng.choice([1, 1, 3]), *rng.choice(shapes)) for _ in range(rng.randint(1, 6))]


def tensors_of(layout):
    attention = [part for segments in (layout.full, layout.windowed) for part in segments[:2]]
    return [layout.coordinates, layout.window_order, layout.window_inverse, *attention, *layout.taps.values()]


class TestVisionLayout(TestCase):
    def check(self, grid, merge, window, device="cpu"):
        order, boundaries = reference.windows(grid, merge, window)
        coordinates = reference.coordinates(grid, merge).repeat(1, 2)
        layout = ops.vision_layout(grid, merge, device, window=window)
        assert_identical(ops.vision_layout(grid, merge, device).coordinates.cpu().long(), coordinates)
        assert_identical(layout.coordinates.cpu().long(), coordinates.view(len(order), -1)[order].view(-1, 4))
        assert_identical(layout.window_order.cpu().long(), order)
        assert_identical(layout.window_inverse.cpu().long(), order.argsort())
        full = reference.cu_seqlens(torch.tensor(grid))
        for segments, expected in ((layout.full, full), (layout.windowed, torch.tensor(boundaries).int())):
            found = (segments.cu_seqlens.cpu(), segments.seq_lens.cpu(), segments.max_seqlen)
            assert_identical(found, (expected, expected.diff(), int(expected.diff().max())))
        return layout

    @parameterized.expand(DEVICES)
    def test_random_grids(self, device):
        self.need(device)
        rng = random.Random(0)
        for _ in range(60):
            merge = rng.choice([1, 2, 2, 3])
            self.check(random_grid(rng, merge), merge, rng.choice([1, 4, 5]), device)

    def test_time(self):
        grid = [(1, 28, 28), (1, 24, 36)] * 8
        self.check(grid, 2, 4)
        report_times(
            "16 images", lambda: reference.windows(grid, 2, 4), lambda: ops.vision_layout(grid, 2, window=4)
        )

    def test_attention_across_frames(self):
        layout = ops.vision_layout([(3, 2, 4), (1, 2, 2)], 2, leading_zeros=2, attend_across_frames=True)
        self.assertEqual((layout.full.cu_seqlens.tolist(), layout.full.max_seqlen), ([0, 0, 24, 28], 24))

    @parameterized.expand([*DEVICES, "meta"])
    def test_one_transfer_with_aligned_slices(self, device):
        self.need(device)
        grid, options = [(1, 6, 10), (3, 2, 6), (1, 6, 10)], {"window": 4, "table": (8, "bicubic")}
        with TorchCalls() as calls:
            layout = ops.vision_layout(grid, 2, device, **options)
        self.assertEqual(calls.names, ["empty"] if device == "cpu" else ["empty", "_to_copy"])
        for tensor in tensors_of(layout):
            self.assertEqual((tensor.storage_offset() % 4, tensor.data_ptr() % 16), (0, 0))

    @needs_gpu
    def test_nothing_waits_for_the_device(self):
        x, table = torch.zeros(128, 64, device="cuda"), torch.zeros(64, 64, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        layout = ops.vision_layout([(1, 6, 10), (2, 2, 2), (1, 6, 10)], 2, "cuda", table=(8, "bicubic"))
        self.assertIs(ops.add_pos_embed(x, table, layout), x)

    def test_a_layout_may_be_written_to(self):
        for tensor in tensors_of(self.check([(1, 10, 10)], 2, 4)):
            tensor.fill_(-1)
        self.check([(1, 10, 10)], 2, 4)

    @parameterized.expand(
        [([],), ([(1, 3, 2)],), ([(0, 2, 2)],), ([(1, -2, 2)],), ([(1, 2)],), ([(1, 2.0, 2)],)]
    )
    def test_irregular_grids(self, grid):
        self.assertRaises(ValueError, ops.vision_layout, grid, 2)

    def test_overflow(self):
        self.assertRaises(OverflowError, ops.vision_layout, [(3, 40000, 40000)], 2)

    def test_ever_new_shapes_stay_within_64_mib(self):
        for side in range(300, 400, 2):
            ops.vision_layout([(1, side, 300)], 2, window=4)
        self.assertTrue(48 << 20 < geometry_cache.used_bytes <= 64 << 20)


class TestGeometryCache(TestCase):
    def test_keeps_the_recent_and_hands_out_nothing_writable(self):
        zeros = GeometryCache(40_000)(lambda size: np.zeros(size, np.uint8))
        kept, dropped = zeros(8000), zeros(8001)
        for size in range(8002, 8020):
            self.assertIs(zeros(8000), kept)
            zeros(size)
        self.assertIsNot(zeros(8001), dropped)
        self.assertIsNot(zeros(30_000), zeros(30_000))
        self.assertFalse(kept.flags.writeable)

    def test_threads(self):
        cache = GeometryCache(40_000)
        full = cache(lambda value: np.full(100, value))
        with ThreadPoolExecutor(4) as pool:
            self.assertTrue(all(pool.map(lambda i: full(i % 50)[0] == i % 50, range(4000))))
        self.assertEqual(cache.used_bytes, sum(size for _, size in cache._entries.values()))
