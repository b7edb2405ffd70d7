"""Two tensor-parallel ranks, of which only one is patched, must make the same collective calls."""

import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical, assert_within_rounding
from sglang_vl_fastpath.testing.families import TOWERS
from support import TestCase, run_python
from support.towers import build, run, tower_patches

# Qwen3-VL's position table all-reduces once per item, or once in all from six items on.
GRIDS = [[(1, 8, 12), (1, 4, 4)] * 2 + [(1, 8, 12)], [(1, 8, 12), (1, 4, 4)] * 3]


@torch.no_grad()
def rank(number, store):
    parts.start_ranks(number, 2, store)
    for family in TOWERS:
        tower = build(family, torch.float32)
        for grid in GRIDS:
            outputs, collectives = [], []
            for setting in ("off", "exact", "on"):
                with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as spy:
                    output, used = run(tower, setting if number == 0 else "off", grid)
                outputs.append(output)
                collectives.append([call.args[0].shape for call in spy.call_args_list])
            assert collectives[0] and collectives[0] == collectives[1] == collectives[2], (
                family,
                collectives,
            )
            assert used == (set() if number else tower_patches(family) - {"qwen3_vl_pos_embed"}), used
            assert_identical(outputs[1], outputs[0])
            assert_within_rounding(outputs[2], outputs[0], outputs[0])


def main():
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        ranks = [context.Process(target=rank, args=(n, Path(folder) / "store"), daemon=True) for n in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(240)
    assert [process.exitcode for process in ranks] == [0, 0]


@pytest.mark.rare
@pytest.mark.newest_sglang_only
class TestRanks(TestCase):
    def test_a_half_patched_pair(self):
        folders = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        done = run_python(
            __file__, setting="off", env={"PYTHONPATH": ":".join(folders), "OMP_NUM_THREADS": "1"}
        )
        self.assertEqual(done.returncode, 0, done.stderr[-4000:])


if __name__ == "__main__":
    main()
