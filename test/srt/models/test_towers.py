"""SGLang's real towers, stock against patched."""

from itertools import product
from unittest import mock

import pytest
import torch
from parameterized import parameterized
from torch.overrides import TorchFunctionMode

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical, assert_within_rounding
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from support import DTYPES, TestCase
from support.calls import TorchCalls
from support.towers import GRID, build, recording, run, tower_patches


def real_depth(family):
    real = FAMILIES[family].real_vision
    return {
        key: real[key]
        for key in ("depth", "fullatt_block_indexes", "deepstack_visual_indexes")
        if key in real
    }


class TestOutputs(TestCase):
    @parameterized.expand(product(TOWERS, DTYPES))
    @pytest.mark.slow
    def test_exact_and_the_rounding_bound_at_real_depth(self, family, dtype):
        tower = build(family, dtype, **real_depth(family))
        stock, _ = run(tower, "off")
        assert_identical(run(tower, "exact"), (stock, {f"{family}_layout"}))
        ours, used = run(tower, "on,-fixes")
        self.assertEqual(used, tower_patches(family))
        assert_within_rounding(ours, stock, run(build(family, torch.float32, **real_depth(family)), "off")[0])

    @parameterized.expand(TOWERS)
    @pytest.mark.slow
    def test_the_same_grids_in_another_order(self, family):
        tower = build(family, torch.float32)
        for grid in (GRID, GRID[::-1], [(t, w, h) for t, h, w in GRID], GRID * 2, GRID[1:2]):
            stock, _ = run(tower, "off", grid)
            assert_identical(run(tower, "exact", grid)[0], stock)
            assert_within_rounding(run(tower, "on", grid)[0], stock, stock)

    @parameterized.expand(TOWERS)
    def test_weights_changed_in_place_between_calls(self, family):
        tower = build(family, torch.float32)
        with parts.setting("on"):
            arguments = parts.tower_inputs(tower, GRID)
            tower(*arguments)
            for parameter in tower.parameters():
                parameter.data.mul_(1 + 0.2 * torch.randn_like(parameter))
            ours = tower(*arguments)
            self.assertEqual(parts.used(), tower_patches(family))
        stock, _ = run(tower, "off")
        assert_within_rounding(ours, stock, stock)

    @parameterized.expand(TOWERS)
    def test_parameter_names_and_the_input_are_unchanged(self, family):
        tower = build(family)
        assert_identical(dict(tower.state_dict()), dict(parts.build_tower(family).state_dict()))
        with parts.setting("on"):
            tower(*(arguments := parts.tower_inputs(tower, GRID)))
        assert_identical(arguments, parts.tower_inputs(tower, GRID))

    @parameterized.expand(TOWERS)
    def test_float16_activations_near_overflow(self, family):
        def large(dtype):
            tower = build(family, dtype)
            mlp = tower.blocks[0].mlp
            last = next(
                getattr(mlp, name) for name in ("fc2", "linear_fc2", "down_proj") if hasattr(mlp, name)
            )
            # Massive channels, as in the real models. With only one or two, the few patches where they
            # cancel would decide the distance, for stock and for us by chance.
            last.weight.data[:16] *= 8192
            return tower

        tower = large(torch.float16)
        with recording([tower.blocks[1]]) as calls:
            stock, _ = run(tower, "off")
        self.assertTrue(10_000 < calls[0][0].abs().max() < 65_504)
        ours, used = run(tower, "on,-fixes")
        self.assertEqual(used, tower_patches(family))
        assert_within_rounding(ours, stock, run(large(torch.float32), "off")[0])

    @parameterized.expand(["qwen2_5_vl", "glm4v"])
    def test_with_a_norm_that_overwrites_its_arguments_as_on_cuda(self, family):
        from sglang.srt.layers import layernorm

        tower, fused = build(family, torch.float32), []
        stock, _ = run(tower, "off")

        def in_place(norm):
            def forward_cpu(x, residual=None):
                if residual is None:
                    return norm.forward_native(x)
                fused.append(norm)
                normed, total = norm.forward_native(x, residual)
                return x.copy_(normed), residual.copy_(total)

            return forward_cpu

        for block in tower.blocks:
            for norm in (block.norm1, block.norm2):
                norm._forward_method = in_place(norm)
        with mock.patch.object(layernorm, "_is_cpu_amx_available", True):  # selects SGLang's own kernel
            ours, used = run(tower, "on")
        self.assertEqual((used, len(fused)), (tower_patches(family), 2 * len(tower.blocks) - 1))
        assert_within_rounding(ours, stock, stock)


class TestAttentionArguments(TestCase):
    """CPU attention ignores arguments that GPU back ends depend on, so each one is compared."""

    @parameterized.expand(product(TOWERS, (False, True)))
    def test_every_argument(self, family, short_path):
        tower = build(family, torch.float32 if short_path else torch.bfloat16)
        attentions = [block.attn for block in tower.blocks]
        for attention in attentions:
            attention._fast_qkv_parallel = short_path  # what GPU back ends take, from 1.0 on

        def record(setting):
            with recording(attentions) as outer, recording([a.qkv_backend for a in attentions]) as inner:
                self.assertEqual(bool(run(tower, setting)[1]), setting != "off")
            self.assertEqual(len(outer), len(inner))
            return outer + inner

        stock = record("off")
        for call in stock if family == "qwen3_vl" else ():
            # On purpose: stock's tables are half as wide, and every layer then doubles them like this.
            for name in {"rotary_pos_emb_cos", "rotary_pos_emb_sin"} & call.keys():
                call[name] = torch.cat([call[name]] * 2, dim=-1)
        assert_identical(record("exact"), stock, strides=True)

        for ours, theirs in zip(record("on,-fixes"), stock, strict=True):
            for name in {0, "q", "k", "v"} & theirs.keys():  # on purpose: activations may differ by rounding
                torch.testing.assert_close(
                    ours[name], theirs[name], rtol=0.02, atol=1e-4 if short_path else 0.25
                )
                ours[name].copy_(theirs[name])
            assert_identical(ours, theirs, strides=True)


class Reads(TorchFunctionMode):
    """Lists the tensors whose values Python reads, which on a GPU waits for the device."""

    def __init__(self):
        super().__init__()
        self.tensors, self.on_the_host = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in {
            "item",
            "tolist",
            "numpy",
            "cpu",
            "__int__",
            "__bool__",
            "__index__",
        }:
            self.tensors.append(args[0])
        result = function(*args, **(kwargs or {}))
        if (kwargs or {}).get("device") == "cpu":  # whatever the tower's device is
            self.on_the_host.append(result)
        return result


class FirstAttention(Exception):
    pass


class TestCounts(TestCase):
    def calls_before_attention(self, tower, grid, setting):
        arguments = parts.tower_inputs(tower, grid)
        with (
            parts.setting(setting),
            mock.patch.object(tower.blocks[0].attn, "forward", side_effect=FirstAttention),
        ):
            self.assertRaises(FirstAttention, tower, *arguments)
            with TorchCalls() as calls:
                self.assertRaises(FirstAttention, tower, *arguments)
        return calls.names

    @parameterized.expand(TOWERS)
    @pytest.mark.slow
    def test_at_most_20_torch_calls_before_the_first_attention(self, family):
        tower = build(family)
        for grid in ([(1, 68, 120)], [(1, 28, 28), (1, 24, 36)] * 8, [(8, 26, 46)]):
            stock, ours = (self.calls_before_attention(tower, grid, setting) for setting in ("off", "on"))
            print(f"{family}, {len(grid)} x {grid[0]}: stock {len(stock)}, ours {len(ours)}")
            self.assertLessEqual(len(ours), 20, ours)

    @parameterized.expand(TOWERS)
    def test_nothing_is_read_back_but_the_hosts_grid(self, family):
        tower = build(family)
        pixels, grid = parts.tower_inputs(tower, GRID)
        for block in tower.blocks:
            block.attn.forward = lambda x, **_: x.clone()

        def reads(setting):
            with parts.setting(setting):
                tower(pixels, grid)
                with Reads() as found:
                    tower(pixels, grid)
            return [
                tensor
                for tensor in found.tensors
                if not any(tensor is host for host in (grid, *found.on_the_host))
            ]

        self.assertEqual(reads("on"), [])
        self.assertTrue(reads("off"))
