"""`tower_graph` on SGLang's real towers, on a GPU, real or pretend. Small buckets keep it quick."""

import contextlib
import copy
import dataclasses
import pickle
import random
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from parameterized import parameterized

import sglang_vl_fastpath
from pretend_gpu.ledger import counting
from sglang_vl_fastpath.catalog import summary
from sglang_vl_fastpath.commands.verify.tower_checks import in_float32
from sglang_vl_fastpath.common.known import KNOWN
from sglang_vl_fastpath.layers import flow, graphs
from sglang_vl_fastpath.ops import buckets
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, assert_within_rounding, distance
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from sglang_vl_fastpath.towers.plan import kept_on
from support import TestCase, needs_gpu, needs_sglang
from support.cards import this_card

SETTING = "on,+triton,+tower_graph"
SIZES = (256, 320)
GRID = [(1, 8, 12), (2, 10, 6)]
LOG = "sglang_vl_fastpath"


def patch():
    return sglang_vl_fastpath._engine.applied("tower_graph")


def call(tower, grid=GRID, seed=0):
    return tower(*parts.tower_inputs(tower, grid, seed))


def stock_call(tower, grid=GRID):
    return type(tower).forward.__wrapped__(tower, *parts.tower_inputs(tower, grid))


def random_grid(rng):
    while True:
        rows = range(rng.choice((1, 1, 2, 5)))
        grid = [(rng.choice((1, 1, 2)), 2 * rng.randint(1, 9), 2 * rng.randint(1, 12)) for _ in rows]
        if sum(t * h * w for t, h, w in grid) <= SIZES[-1]:
            return grid


class GraphTestCase(TestCase):
    def tower(self, family, setting=SETTING, sizes=SIZES[:1], **options):
        self.enterContext(parts.setting(setting))
        parts.capture_graphs(tower := parts.build_tower(family, **options), sizes)
        return tower

    def assert_right(self, tower, replays, grid=GRID):
        before = patch().calls
        self.assertLess(distance(call(tower, grid), stock_call(tower, grid)), 0.04)
        self.assertEqual(patch().calls - before, replays)


@needs_gpu
@needs_sglang
class TestReplays(GraphTestCase):
    @parameterized.expand(product(TOWERS, (SETTING, "on,+tower_graph")))
    def test_random_grids_are_within_rounding(self, family, setting):
        rng = random.Random(family)
        grids = [[(1, 2, 2)], [(1, 2, 160)], [(1, 16, 16)], *(random_grid(rng) for _ in range(9))]
        grids += [[(70, 2, 2)]] * (this_card() in ("h100", "b200"))
        stock, wide = parts.build_tower(family), in_float32(family)
        expected = [[call(tower, grid) for grid in grids] for tower in (stock, wide)]
        tower = self.tower(family, setting, SIZES)
        ours = [call(tower, grid) for grid in grids]  # each must survive the replays after it
        self.assertEqual(patch().calls, len(grids))
        # The bound is on a norm of many values, which one small image does not have.
        assert_within_rounding(*map(torch.cat, (ours, *expected)))
        for grid, one, of_stock, truth in zip(grids, ours, *expected):
            self.assertLess(distance(one, truth), 1.5 * distance(of_stock, truth), grid)

    @parameterized.expand(TOWERS)
    def test_a_whole_tower_is_a_few_launches_and_copies(self, family):
        tower = self.tower(family)
        arguments = parts.tower_inputs(tower, GRID)
        with counting() as counts, mock.patch.object(flow.TowerFlow, "compute", side_effect=AssertionError):
            tower(*arguments)
        self.assertLessEqual(counts["launches"] + counts["transfers"], 5)
        self.assertEqual((counts["syncs"], counts["pageable uploads"], patch().calls), (0, 0, 1))
        assert_identical(arguments, parts.tower_inputs(tower, GRID))

    @parameterized.expand(TOWERS)
    def test_an_earlier_calls_nan_never_reaches_a_later_one(self, family):
        tower = self.tower(family)
        before = call(tower)
        pixels, grid = parts.tower_inputs(tower, [(1, 16, 16)])
        self.assertTrue(tower(pixels.fill_(torch.nan), grid).isnan().all())
        assert_identical(call(tower), before)

    def test_pixels_on_the_host_in_another_type_after_a_start_in_inference_mode(self):
        tower = self.tower("qwen3_vl")
        with torch.inference_mode():
            parts.capture_graphs(tower, SIZES[:1])
        expected = call(tower)
        pixels, grid = parts.tower_inputs(tower, GRID)
        assert_identical(tower(pixels.float().cpu(), grid.tolist()), expected)
        self.assertEqual(patch().calls, 2)

    @parameterized.expand(TOWERS)
    def test_a_larger_input_runs_eagerly_says_so_once_and_leaves_the_graphs_sound(self, family):
        tower = self.tower(family)
        with self.assertLogs(LOG) as logs:
            for width in (200, 600):  # the second makes Qwen2-VL replace its rotary table
                self.assert_right(tower, 0, [(1, 2, width)])
        self.assertEqual(sum("than the largest graph" in line for line in logs.output), 1)
        self.assert_right(tower, 1)

    def test_pixels_of_another_width_fail_as_in_stock(self):
        tower = self.tower("qwen2_vl")
        pixels, grid = parts.tower_inputs(tower, GRID)
        self.assertRaises(RuntimeError, tower, pixels[:, :1], grid)


@needs_gpu
@needs_sglang
@pytest.mark.any_card
class TestChanges(GraphTestCase):
    def model(self, family):
        """SGLang's whole model, which has been through the step at which a server captures."""
        parts.start_ranks()
        self.enterContext(parts.setting(SETTING))
        self.processor = self.enterContext(contextlib.closing(parts.Processor(family)))
        with mock.patch.object(graphs, "SIZES", SIZES[:1]):
            return path.build_model(self.processor)

    def load_from_disk(self, model):
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.model_loader.loader import DefaultModelLoader

        config = copy.copy(self.processor.config)
        config.model_path = str(parts.checkpoint(self.processor.family.name))
        loader = DefaultModelLoader(LoadConfig())
        weights = loader._get_weights_iterator(loader.Source.init_new(config, model))
        loader.load_weights_and_postprocess(model, weights, model.visual.device)

    @parameterized.expand(TOWERS)
    def test_updates_from_disk_and_from_tensors_and_a_released_memory(self, family):
        from sglang.srt.managers.scheduler_components import weight_updater as memory
        from sglang.srt.model_executor.model_runner_components import weight_updater

        model = self.model(family)
        tower, results = model.visual, [call(model.visual)]

        def check():
            self.assert_right(tower, 1)
            results.append(call(tower))

        changed = [(name, 0.5 * value) for name, value in model.named_parameters() if "visual" in name]
        weight_updater._model_load_weights_direct(model, [pair for pair in changed if "norm" in pair[0]])
        check()
        self.load_from_disk(model)
        check()
        self.assertGreater(min(map(distance, results, results[1:])), 0.1)

        # A release keeps the addresses and loses the values. SGLang restores only the buffers.
        buffers = memory._export_static_state(model)
        for tensor in (*tower.parameters(), *tower.buffers()):
            tensor.data.fill_(-7)
        memory._import_static_state(model, buffers)
        self.load_from_disk(model)
        check()
        assert_identical(results[3], results[2])

    @parameterized.expand(
        [
            ("data", lambda layer: setattr(layer.weight, "data", layer.weight.data * 2)),
            ("parameter", lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight * 2))),
            ("bias", lambda layer: setattr(layer, "bias", None)),
        ]
    )
    def test_a_replaced_weight_ends_the_replays(self, _, change):
        tower = self.tower("qwen3_vl")
        self.assert_right(tower, 1)
        change(tower.blocks[2].attn.proj)
        with self.assertLogs(LOG, "WARNING") as logs:
            self.assert_right(tower, 0)
            self.assert_right(tower, 0)
        self.assertEqual(["weights have moved" in line for line in logs.output], [True])
        self.assertIsNone(kept_on(tower).captured)  # their memory is given back

    def test_a_replaced_module_ends_the_replays(self):
        tower = self.tower("qwen2_vl")
        tower.blocks[0].mlp, tower.blocks[1].mlp = tower.blocks[1].mlp, tower.blocks[0].mlp
        self.assert_right(tower, 0)

    @parameterized.expand(product(("qwen2_vl", "qwen3_vl"), ("hook", "instance", "class")))
    def test_a_hook_is_never_bypassed_and_the_graphs_wait_for_its_removal(self, family, how):
        tower = self.tower(family)
        act = tower.blocks[1].mlp.act
        self.assert_right(tower, 1)
        owner = act if how == "instance" else type(act)
        with (
            act.register_forward_hook(lambda _, args, out: 3 * out)
            if how == "hook"
            else mock.patch.object(owner, "forward", lambda *args, run=owner.forward: 3 * run(*args))
        ):
            self.assert_right(tower, 0)
        self.assert_right(tower, 1)

    @parameterized.expand(["class", "instance"])
    def test_other_arithmetic_for_a_linear_layer_is_never_bypassed(self, how):
        tower = self.tower("glm4v")
        kind = type((layer := tower.blocks[1].attn.proj).quant_method)

        def apply(*args, run=kind.apply, **options):
            return 0.5 * run(*args, **options)

        with (
            mock.patch.object(kind, "apply", apply)
            if how == "class"
            else mock.patch.object(layer, "quant_method", type("UnquantizedToo", (kind,), {"apply": apply})())
        ):
            self.assert_right(tower, 0)
        self.assert_right(tower, 1)

    def test_gradients_and_a_changed_setting_run_eagerly(self):
        tower = self.tower("qwen2_vl", "on,+tower_graph")
        with torch.enable_grad():
            self.assertTrue(call(tower).requires_grad)
        self.assert_right(tower, 1)
        sglang_vl_fastpath.apply(SETTING)
        self.assert_right(tower.to(tower.dtype), 0)  # `to` builds the new setting's kernels

    def test_a_copy_of_the_tower_gets_no_graphs(self):
        kept = kept_on(self.tower("glm4v"))
        self.assertIsNotNone(kept.captured)
        for other in (copy.deepcopy(kept), pickle.loads(pickle.dumps(kept))):
            self.assertEqual((other.plan, other.captured), (None, None))


def baked_in_length():
    """Attention gets the lengths that the buffer held at the capture."""

    constants = []

    def layout(buffer, *args, make=buckets.padded_layout):
        constants.append(make(buffer.clone(), *args).full)
        return dataclasses.replace(make(buffer, *args), full=constants[-1])

    return mock.patch.object(buckets, "padded_layout", layout)


def stale_buffer():
    """Calls write their pixels elsewhere than the graphs read them."""

    def capture(self, *args, original=graphs.TowerGraphs._capture):
        graph = original(self, *args)
        vars(self).setdefault("old", []).append(self._pixels)
        self._pixels = self._pixels.clone()
        return graph

    return mock.patch.object(graphs.TowerGraphs, "_capture", capture)


def merged_last_frames():
    def pad(ends, lengths, *args, original=buckets._pad_segments):
        original(ends, lengths, *args)
        ends[9:-1] = ends[8]
        lengths[:] = ends[1:] - ends[:-1]

    return mock.patch.object(buckets, "_pad_segments", pad)


def failing_capture():
    return mock.patch("torch.cuda.graph", side_effect=RuntimeError("out of memory"))


@needs_gpu
@needs_sglang
@pytest.mark.any_card
class TestStartUp(GraphTestCase):
    def report(self, family):
        model = next(one for one in KNOWN.values() if one.type == family)._replace(on_an_encoder=True)
        with self.assertLogs(LOG) as logs:
            summary._report("encoder", model, why_no_http=None)
        return logs.output[-1].partition(";")[0]

    def test_it_logs_its_time_and_memory(self):
        with self.assertLogs(LOG) as logs:
            self.tower("qwen2_5_vl", f"{SETTING},strict")
        self.assertRegex("".join(logs.output), r"checked \d+ tower graphs .* in [\d.]+ s. They hold \d+ MiB")
        self.assertIn("tower_graph", self.report("qwen2_5_vl"))
        self.assertNotIn("WARNING", "".join(logs.output))

    @parameterized.expand(
        [
            ("dummy", lambda values: values.uniform_(-1e-3, 1e-3)),
            ("infinite", lambda values: values.fill_(torch.inf)),
        ]
    )
    def test_weights_that_would_hide_a_fault_are_named(self, _, change):
        tower = self.tower("qwen3_vl")
        for parameter in tower.parameters():
            change(parameter.data)
        with self.assertLogs(LOG, "WARNING") as logs:
            parts.capture_graphs(tower, SIZES[:1])
        self.assertEqual(["proves little" in line for line in logs.output], [True])

    @parameterized.expand(
        [
            *product(TOWERS, [baked_in_length], ["from the eager tower"]),
            ("qwen2_vl", stale_buffer, "from the eager tower"),
            ("qwen2_vl", merged_last_frames, "from the eager tower"),
            ("qwen2_vl", failing_capture, "could not be captured.*out of memory"),
        ]
    )
    def test_a_wrong_graph_never_serves_and_stops_a_strict_start(self, family, fault, message):
        with fault(), self.assertLogs(LOG, "WARNING") as logs:
            tower = self.tower(family)
        self.assertRegex(logs.output[-1], f"tower_graph is not used: .*{message}")
        self.assert_right(tower, 0)
        self.assertNotIn("tower_graph", self.report(family))
        sglang_vl_fastpath.apply(f"{SETTING},strict")
        self.assertRaisesRegex(RuntimeError, f"tower_graph.*{message}", self.report, family)

    @parameterized.expand(["sdpa", "sharded", "quantised", "position table", "pipeline stage"])
    def test_what_cannot_be_captured_runs_eagerly_and_says_so_once(self, case):
        from sglang.srt.model_executor.model_runner_components import load_model_utils

        parts.start_ranks()
        self.addCleanup(parts.publish)
        parts.publish(**({"mm_attention_backend": "sdpa"} if case == "sdpa" else {}))
        self.enterContext(
            parts.setting(f"{SETTING},strict" + ",-glm4v_pos_embed" * (case == "position table"))
        )
        model = SimpleNamespace(visual=(tower := parts.build_tower("glm4v")))
        layer = tower.blocks[1].attn.proj
        if case == "sharded":
            layer.input_size *= 2
        elif case == "quantised":
            layer.quant_method.__class__ = type("Fp8LinearMethod", (type(layer.quant_method),), {})
        elif case == "pipeline stage":
            model.pp_group = SimpleNamespace(is_first_rank=False)
        with self.assertLogs(LOG) as logs:
            load_model_utils.maybe_precompile_model_kernels_after_loading(model, "cuda")
            self.assert_right(tower, 0)
        self.assertEqual(sum(case in line.lower() for line in logs.output), 1, logs.output)
        self.assertNotIn("tower_graph", self.report("glm4v"))

    def test_deterministic_inference_captures_nothing(self):
        from sglang.srt.runtime_context import get_exec

        parts.start_ranks()
        with get_exec().deterministic.override(enable_deterministic_inference=True):
            self.assertIsNone(kept_on(self.tower("qwen2_vl")).captured)


@needs_gpu
@needs_sglang
class TestLaunches(TestCase):
    @parameterized.expand(zip(TOWERS, (9, 9, 8, 9)))
    def test_for_each_block_under_triton(self, family, most):
        def launches(depth):
            taps = {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [0]}
            options = {name: taps[name] for name in taps if name in FAMILIES[family].small_vision}
            with parts.setting("on,+triton"):
                call(tower := parts.build_tower(family, depth=depth, **options))
                with counting() as counts:
                    call(tower)
            return counts["launches"]

        self.assertLessEqual(launches(3) - launches(2), most)
