import random
import tracemalloc

import numpy as np
import torch
from parameterized import parameterized

from sglang_vl_fastpath import compute_cu_seqlens_from_grid_numpy as cu_seqlens
from sglang_vl_fastpath.testing import parts, reference
from sglang_vl_fastpath.testing.compare import assert_identical
from support import DEVICES, TestCase, needs_sglang, outcome, report_times


def random_grid(rows):
    return torch.cat([torch.randint(0, 4, (rows, 1)), torch.randint(0, 60, (rows, 2))], dim=1)


class TestCuSeqlens(TestCase):
    @parameterized.expand([(device, rows) for device in DEVICES for rows in (1, 128, 512, 2048, 8192)])
    def test_parity_and_time(self, device, rows):
        self.need(device)
        grid = random_grid(rows).to(device)
        assert_identical(cu_seqlens(grid), reference.cu_seqlens(grid).cpu())
        report_times(f"{rows} rows on {device}", lambda: reference.cu_seqlens(grid), lambda: cu_seqlens(grid))

    @parameterized.expand(
        [(name,) for name in ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")]
    )
    def test_products_do_not_wrap_in_a_narrow_type(self, name):
        grid = np.array([[3, 120, 120], [0, 2, 2]], name)
        for form in (grid, torch.from_numpy(grid), grid.tolist(), np.asfortranarray(grid)):
            assert_identical(cu_seqlens(form), torch.tensor([0, 14400, 28800, 43200], dtype=torch.int32))

    @parameterized.expand(
        [([],), (torch.empty(0, 3, dtype=torch.long),), ([[0, 4, 4]],), ([[0, 2**62, 2**62]],)]
    )
    def test_no_frames(self, grid):
        assert_identical(cu_seqlens(grid), torch.zeros(1, dtype=torch.int32))

    def test_largest_total(self):
        self.assertEqual(cu_seqlens([[1, 1, 2**31 - 2], [1, 1, 1]]).tolist(), [0, 2**31 - 2, 2**31 - 1])

    @parameterized.expand(
        [
            ([[3, 40000, 40000]], 4800000000),
            ([[1, 1, 2**31 - 1], [1, 1, 1]], 2**31),
            ([[2**20, 64, 64]], 2**32),
            ([[2**40, 2, 2]], 2**42),
            ([[1, 2**32, 2**32]], 2**64),  # zero in int64
            ([[1, 1, 2**63]], 2**63),
            (torch.tensor([[1, 65536, 65536]], dtype=torch.int32), 2**32),
        ]
    )
    def test_overflow_names_the_total_and_allocates_nothing(self, grid, total):
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        with self.assertRaisesRegex(OverflowError, str(total)):
            cu_seqlens(grid)
        self.assertLess(tracemalloc.get_traced_memory()[1], 1 << 20)

    @parameterized.expand(
        [
            ([[1, -2, -2]],),
            ([[-1, 2, 2]],),
            ([1, 2, 2],),
            ([[1, 2]],),
            ([[1, 2, 2], [1]],),
            ([[1.0, 2, 2]],),
            (None,),
        ]
        + [(torch.ones(1, 3, dtype=dtype),) for dtype in (torch.bfloat16, torch.bool)]
    )
    def test_malformed(self, grid):
        with self.assertRaises(ValueError):
            cu_seqlens(grid)

    @needs_sglang
    def test_against_stock_on_odd_grids(self):
        from sglang.srt.models import utils

        rng = random.Random(0)
        grids = [torch.tensor([rng.choices([0, 1, 2, 3, 7, 64], k=3) for _ in range(4)]) for _ in range(200)]
        grids += [
            torch.tensor([[-1, 2, 2]]),
            torch.ones(2, 2, dtype=torch.long),
            torch.ones(3, dtype=torch.long),
        ]
        stock = [outcome(utils.compute_cu_seqlens_from_grid_numpy, grid) for grid in grids]
        with parts.setting("exact"):
            for grid, expected in zip(grids, stock):
                found = outcome(utils.compute_cu_seqlens_from_grid_numpy, grid)
                assert_identical(found, ValueError if isinstance(expected, type) else expected)
            self.assertEqual(parts.used(), {"cu_seqlens"})
