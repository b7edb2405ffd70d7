from itertools import product
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops import pos_embed
from sglang_vl_fastpath.ops.geometry import TAPS
from sglang_vl_fastpath.ops.kernel import Kernel
from sglang_vl_fastpath.testing import parts, reference
from sglang_vl_fastpath.testing.compare import assert_within_rounding
from support import DEVICES, DTYPES, TestCase, needs_sglang, report_times
from support.calls import TorchCalls

TABLES = [(48, "bilinear"), (24, "bicubic")]
GRIDS = [
    [(1, 2, 2)],
    [(1, 68, 120)],
    [(4, 6, 200)],
    [(1, 24, 24), (1, 48, 48)],
    [(1, 8, 12), (2, 30, 4), (1, 8, 12), (1, 8, 12)],
]


def inputs(grid, side, width, dtype, device="cpu"):
    shapes = [(sum(t * h * w for t, h, w in grid), width), (side * side, width)]
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def ours(x, table, grid, side, mode):
    return ops.add_pos_embed(x, table, ops.vision_layout(grid, 2, x.device, table=(side, mode)))


class TestAddPosEmbed(TestCase):
    def check(self, grid, side, mode, dtype, device="cpu"):
        x, table = inputs(grid, side, 72, dtype, device)
        expected = reference.add_pos_embed(x, table, grid, 2, mode)
        in_float32 = reference.add_pos_embed(x.float(), table, grid, 2, mode)
        self.assertIs(ours(x, table, grid, side, mode), x)
        assert_within_rounding(x, expected, in_float32)

    @parameterized.expand(product(TABLES, DEVICES, DTYPES))
    def test_parity(self, table, device, dtype):
        self.need(device)
        for grid in GRIDS:
            self.check(grid, *table, dtype, device)
        self.assertTrue(device == "cuda" or pos_embed.CPU_KERNEL.is_built(dtype, TAPS[table[1]]))

    @parameterized.expand(product(TABLES, DTYPES))
    def test_the_path_that_a_gpu_takes_on_a_cpu(self, table, dtype):
        with mock.patch.object(pos_embed, "CPU_KERNEL", Kernel("missing")), TorchCalls() as calls:
            for grid in GRIDS:
                self.check(grid, *table, dtype)
        self.assertEqual(sum("embedding_bag" in name for name in calls.names), 2 * len(GRIDS))

    @parameterized.expand(product(TABLES, DEVICES))
    def test_time(self, kind, device):
        self.need(device)
        grid = [(1, 68, 120)]
        self.check(grid, *kind, torch.bfloat16, device)
        x, table = inputs(grid, kind[0], 1152, torch.bfloat16, device)
        report_times(
            f"{kind[1]} on {device}",
            lambda: reference.add_pos_embed(x, table, grid, 2, kind[1]),
            lambda: ours(x, table, grid, *kind),
        )

    @parameterized.expand(
        [
            ("short x", lambda x, table: (x[1:], table)),
            ("strided x", lambda x, table: (x[:, ::2], table[:, :4].contiguous())),
            ("short table", lambda x, table: (x, table[1:])),
            ("narrow table", lambda x, table: (x, table[:, :4].contiguous())),
            ("other type", lambda x, table: (x, table.half())),
        ]
    )
    def test_bad_tensors(self, _, spoil):
        tensors = spoil(*inputs(GRIDS[0], 4, 8, torch.float32))
        self.assertRaises(ValueError, ours, *tensors, GRIDS[0], 4, "bilinear")

    @parameterized.expand(["qwen3_vl", "glm4v"])
    @needs_sglang
    def test_against_stock(self, family):
        tower = parts.build_tower(family, torch.float32)
        for grid in GRIDS:
            x = torch.zeros(sum(t * h * w for t, h, w in grid), 64, device=tower.device)
            if family == "qwen3_vl":
                stock = tower.fast_pos_embed_interpolate_from_list(grid)
                found = ours(x, tower.pos_embed.weight, grid, 48, "bilinear")
            else:
                frames = parts.tower_inputs(tower, grid)[1]
                stock = tower.embeddings(
                    x, frames.prod(1).tolist(), frames, *reference.coordinates(grid, 2).T
                )
                found = ours(x, tower.embeddings.position_embedding.weight, grid, 24, "bicubic")
            assert_within_rounding(found, stock, stock)
