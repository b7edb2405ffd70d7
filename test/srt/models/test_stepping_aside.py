"""What a tower's fast path does not cover gets stock's code."""

from itertools import product
from unittest import mock

import torch
from parameterized import parameterized

import sglang_vl_fastpath
from sglang_vl_fastpath.ops import add_norm
from sglang_vl_fastpath.ops.kernel import Kernel
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from support import TestCase, outcome
from support.towers import GRID, UNCOVERED, build, run


class TestSteppingAside(TestCase):
    @parameterized.expand(product(TOWERS, UNCOVERED))
    def test_uncovered(self, family, name):
        tower = build(family)
        arguments = parts.tower_inputs(tower, GRID)
        with UNCOVERED[name](tower):
            stock = tower(*arguments)
        with parts.setting("on,-fixes"), UNCOVERED[name](tower):
            assert_identical(tower(*arguments), stock)
            self.assertLessEqual(parts.used(), {"cu_seqlens"})

    @parameterized.expand(["qwen2_5_vl", "qwen3_vl"])
    def test_vit_graph_mode(self, family):
        from sglang.srt.environ import envs

        tower = build(family)
        tower.enable_cg = family == "qwen2_5_vl"
        # Capturing needs a GPU, so the graph's entry point is where this ends.
        with (
            mock.patch.object(type(tower), "forward_with_cuda_graph", return_value="the graph"),
            envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.override(family == "qwen3_vl"),
        ):
            self.assertEqual(run(tower, "on"), ("the graph", set()))

    @parameterized.expand(TOWERS)
    def test_malformed_grids(self, family):
        tower = build(family)
        pixels, _ = parts.tower_inputs(tower, [(1, 4, 6)])
        rows = (
            [[1, 3, 8]],
            [[1, 4, 4]],
            [[1, 4, 6], [0, 2, 2]],
            [[1, -4, -6]],
            [[2, 2, 6]],
            [[1, 24, 1]],
            [1, 4, 6],
        )
        grids = [*map(torch.tensor, rows), torch.empty(0, 3).long(), torch.tensor([[1.0, 4, 6]]), [[1, 4, 6]]]
        stock = [outcome(tower, pixels, grid) for grid in grids]
        with parts.setting("exact"):
            assert_identical([outcome(tower, pixels, grid) for grid in grids], stock)

    @parameterized.expand(
        product(TOWERS, [{"enable_deterministic_inference": True}, {"rl_on_policy_target": "fsdp"}])
    )
    def test_deterministic_settings_select_exact(self, family, setting):
        from sglang.srt.runtime_context import get_exec

        tower = build(family)
        with get_exec().deterministic.override(**setting):
            assert_identical(run(tower, "on,-fixes"), (run(tower, "off")[0], {f"{family}_layout"}))
            with parts.setting("on"):
                states = {patch.state for patch in sglang_vl_fastpath.status() if patch.kind == "rounding"}
        self.assertEqual(states, {"off"})

    @parameterized.expand(TOWERS)
    def test_gradients_keep_the_in_place_kernels_out(self, family):
        tower = build(family)
        with torch.enable_grad():
            assert_identical(run(tower, "on,-fixes"), (run(tower, "off")[0], {f"{family}_layout"}))

    def test_settings_for_determinism_that_cannot_be_read_select_exact(self):
        tower = build("qwen2_vl")
        with parts.setting("on"), mock.patch("sglang.srt.runtime_context.get_exec", return_value=object()):
            tower(*parts.tower_inputs(tower, GRID))
            self.assertEqual(parts.used(), {"qwen2_vl_layout"})

    def test_a_norm_with_unusual_options_keeps_its_own_code(self):
        tower = build("qwen2_5_vl")
        tower.blocks[1].norm1.variance_size_override = 32
        assert_identical(run(tower, "on,-fixes"), (run(tower, "off")[0], {"qwen2_5_vl_layout"}))

    def test_a_forward_never_compiles(self):
        tower = build("qwen2_vl")
        with mock.patch.object(add_norm, "_CPU", Kernel("add_norm_cpu")) as unbuilt:
            assert_identical(run(tower, "on"), (run(tower, "off")[0], {"qwen2_vl_layout"}))
            self.assertFalse(unbuilt.is_built(tower.dtype, True))

    def test_a_hook_that_keeps_the_mlps_output_sees_it_intact(self):
        tower, kept = build("qwen2_vl"), []
        tower.blocks[0].mlp.register_forward_hook(lambda _, args, out: kept.extend([out, out.clone()]))
        self.assertIn("qwen2_vl_norm", run(tower, "on")[1])
        assert_identical(*kept)

    @parameterized.expand([("qwen3_vl", "pos_embed"), ("glm4v", "embeddings")])
    def test_a_hooked_position_table_is_still_called(self, family, name):
        tower = build(family)
        getattr(tower, name).register_forward_hook(lambda _, args, out: out * 2)
        assert_identical(
            run(tower, f"on,-fixes,-{family}_norm"), (run(tower, "off")[0], {f"{family}_layout"})
        )
