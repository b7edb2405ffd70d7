"""A tower's plan lasts from call to call, and follows whatever changes between two of them."""

import contextlib
import gc
import weakref
from itertools import product
from unittest import mock

import torch
from parameterized import parameterized

import sglang_vl_fastpath
from sglang_vl_fastpath.ops import add_norm
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_within_rounding
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.towers import kernels
from support import TestCase
from support.towers import GRID, UNCOVERED, build, tower_patches

# The device does not change under a running server.
CHANGES = {name: change for name, change in UNCOVERED.items() if name != "npu"}


def calls():
    return {patch.name: patch.calls for patch in sglang_vl_fastpath.status() if patch.calls}


class TestPlan(TestCase):
    def start(self, family):
        tower = build(family, torch.float32)
        self.arguments = parts.tower_inputs(tower, GRID[:1])
        self.enterContext(parts.setting("on"))
        tower(*self.arguments)
        return tower

    def assert_as_stock(self, tower):
        stock = type(tower).forward.__wrapped__(tower, *self.arguments)
        assert_within_rounding(tower(*self.arguments), stock, stock)

    @parameterized.expand(TOWERS)
    def test_later_calls_choose_and_check_nothing_and_are_counted(self, family):
        tower = self.start(family)
        with (
            mock.patch.object(kernels, "choose", side_effect=AssertionError),
            mock.patch.object(add_norm, "_check", side_effect=AssertionError),
        ):
            for grid in (GRID, [(1, 2, 90)]):
                tower(*parts.tower_inputs(tower, grid))
        self.assertEqual(calls(), dict.fromkeys(tower_patches(family), 3))

    @parameterized.expand(product(("qwen2_vl", "glm4v"), CHANGES))
    def test_a_change_after_the_first_call_is_seen_and_so_is_its_end(self, family, name):
        tower = self.start(family)
        with CHANGES[name](tower):
            self.assert_as_stock(tower)
        self.assertEqual(calls()[f"{family}_layout"], 1)
        self.assert_as_stock(tower)
        self.assertEqual(calls()[f"{family}_norm"], 2)

    @parameterized.expand(TOWERS)
    def test_replaced_weights_serve_at_once(self, family):
        tower = self.start(family)
        other = {name: value * (1 + torch.rand_like(value)) for name, value in tower.state_dict().items()}
        tower.load_state_dict(other, assign=True)
        self.assert_as_stock(tower)
        self.assertEqual(calls()[f"{family}_norm"], 2)

    def test_a_weight_of_another_type_never_reaches_the_kernel(self):
        tower = self.start("qwen2_5_vl")
        tower.blocks[2].norm1.weight.data = tower.blocks[2].norm1.weight.data.bfloat16()
        self.assert_as_stock(tower)
        self.assertEqual(calls()["qwen2_5_vl_norm"], 1)

    def test_what_a_hooked_layer_returns_is_checked(self):
        tower = self.start("qwen2_vl")
        tower.blocks[0].mlp.fc2.register_forward_hook(lambda _, args, out: (out[0].half(), None))
        self.assertRaisesRegex(ValueError, "must be a contiguous", tower, *self.arguments)

    @parameterized.expand([(torch.enable_grad,), (lambda: torch.autocast("cpu"),)])
    def test_a_mode_of_one_call_does_not_last(self, mode):
        tower = self.start("qwen2_vl")
        with mode(), contextlib.suppress(RuntimeError):
            tower(*self.arguments)
        self.assert_as_stock(tower)
        self.assertEqual(calls()["qwen2_vl_norm"], 2)

    def test_it_does_not_keep_its_tower_alive(self):
        tower = weakref.ref(self.start("glm4v"))
        gc.collect()
        self.assertIsNone(tower())
