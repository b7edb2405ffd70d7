"""The scheduler's host work: decode positions, padding, salts and the warm-up."""

import random
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.common.item_marks import SALT
from sglang_vl_fastpath.testing import parts, steps
from sglang_vl_fastpath.testing.compare import assert_identical
from support import TestCase, outcome, run_python
from support.prefill import fresh

# Real head counts, the warm-up image's grid, and then a real image, on both of attention's paths
COMPILATIONS = """
import torch
from torch._dynamo.utils import counters
from sglang_vl_fastpath.scheduler import warm_up
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS

torch.compiler.set_stance(force_backend="eager")  # the guards are Dynamo's, whatever makes the kernel
torch.set_grad_enabled(False)
for family, side in zip(TOWERS, (4, 4, 16, 8)):
    real = FAMILIES[family].real_vision
    width = FAMILIES[family].width_key
    tower = parts.build_tower(family, depth=1, num_heads=real["num_heads"], **{width: real[width]})
    for short_path in (False, True):
        tower.blocks[0].attn._fast_qkv_parallel = short_path
        late, outputs = [], []
        for setting in ("off", "off,+warm_up"):
            torch.compiler.reset()
            warm_up._warm.clear()
            with parts.setting(setting):
                tower(*parts.tower_inputs(tower, [(1, side, side)]))
                ready = counters["stats"]["unique_graphs"]
                outputs.append([tower(*parts.tower_inputs(tower, [g])) for g in ((1, 6, 10), (2, 2, 4))])
                late.append(counters["stats"]["unique_graphs"] - ready)
        print("LATE", family, *late, all(map(torch.equal, *outputs)))
"""


def both(function, patch):
    """The outcome of stock and of ours, and whether the fast path ran."""
    stock = outcome(function)
    with parts.setting(f"off,+{patch}"):
        assert_identical(outcome(function), stock, strides=True)
        return patch in parts.used()


class TestEmbeddingSalts(TestCase):
    @parameterized.expand([("on", 1, "tenant"), ("on", 2, None), ("on,+encode_once", 2, "tenant")])
    def test_ranks_that_may_differ_keep_stocks_namespace(self, setting, ranks, expected):
        from sglang.srt.managers.scheduler import Req
        from sglang.srt.sampling.sampling_params import SamplingParams

        ids, media = fresh("qwen3_vl", "image")
        request = Req("rid", "", array("q", ids), SamplingParams())
        [item] = media.mm_items
        item.model_specific_data = {**item.model_specific_data, SALT: "tenant"}
        parallel = SimpleNamespace(tp_size=ranks, nnodes=ranks)
        with (
            parts.setting(setting),
            mock.patch("sglang.srt.runtime_context.get_parallel", return_value=parallel),
        ):
            request.extend_image_inputs(media)
        self.assertEqual(request.extra_key, expected)


class TestDecodePositions(TestCase):
    def setUp(self):
        super().setUp()
        parts.publish()

    def test_batches_that_change_from_step_to_step(self):
        rng = random.Random(0)
        requests = steps.decoding_requests(40, rng)
        for number in range(60):
            batch = [(inputs, length + number) for inputs, length in rng.sample(requests, rng.randint(1, 20))]
            for _ in range(2):
                self.assertEqual(
                    both(steps.decode_step(batch, "cpu"), "decode_mrope"), any(i for i, _ in batch)
                )

    @parameterized.expand([(1,), (4,)])
    def test_speculative_steps(self, drafts):
        step = steps.decode_step(steps.decoding_requests(9, random.Random(0)), "cpu", drafts=drafts)
        self.assertTrue(both(step, "decode_mrope"))

    def test_media_that_a_session_adds_to_a_request(self):
        [(inputs, length)] = steps.decoding_requests(1, random.Random(0), text_share=0)
        for _ in range(2):
            self.assertTrue(both(steps.decode_step([(inputs, length)], "cpu"), "decode_mrope"))
            inputs.mrope_position_delta = inputs.mrope_position_delta - 7
            inputs.mrope_position_delta_device_cache = None

    def test_the_lengths_upload_count(self):
        step = steps.decode_step(steps.decoding_requests(8, random.Random(0)), "cpu", ahead=1)
        self.assertTrue(both(step, "decode_mrope"))

    def test_a_result_that_is_written_to_does_not_reach_the_next_step(self):
        step = steps.decode_step(steps.decoding_requests(8, random.Random(0)), "cpu")
        self.assertTrue(both(lambda: step().add_(5), "decode_mrope"))
        self.assertTrue(both(step, "decode_mrope"))

    def test_a_position_that_is_still_in_the_table_and_rl_get_stock(self):
        from sglang.srt.runtime_context import get_exec

        requests = steps.decoding_requests(8, random.Random(0))
        self.assertFalse(
            both(steps.decode_step([(inputs, 3) for inputs, _ in requests], "cpu"), "decode_mrope")
        )
        with get_exec().deterministic.override(rl_on_policy_target="fsdp"):
            self.assertFalse(both(steps.decode_step(requests, "cpu"), "decode_mrope"))


class TestPadding(TestCase):
    def setUp(self):
        super().setUp()
        import sglang.srt.managers.scheduler  # noqa: F401 (the patch arrives with it)

    def pad(self, ids, inputs):
        from sglang.srt.managers import mm_utils

        before = ids[:]
        used = both(lambda: mm_utils.pad_mm_tokens(ids, inputs), "pad_tokens")
        self.assertEqual(ids, before)
        return used

    def test_random_prompts(self):
        rng = random.Random(0)
        for _ in range(100):
            items = [
                (rng.choice(["IMAGE", "VIDEO", "AUDIO"]), rng.randint(1, 4), rng.randint(1, 9))
                for _ in range(3)
            ]
            self.assertTrue(self.pad(*steps.prompt_to_pad(items)))

    def test_the_result_can_grow(self):
        from sglang.srt.managers import mm_utils

        with parts.setting("exact"):
            padded = mm_utils.pad_mm_tokens(*steps.prompt_to_pad([("VIDEO", 2, 5)]))
            padded.append(9)
            self.assertEqual((padded[-1], parts.used()), (9, {"pad_tokens"}))

    @parameterized.expand([([(2, 900)],), ([(-3, 4)],), ([(5, 2)],), ([(1, 6), (4, 8)],), ([],), (None,)])
    def test_odd_offsets_get_stock(self, offsets):
        ids, inputs = steps.prompt_to_pad([("IMAGE", 2, 5)])
        inputs.mm_items[0].offsets = offsets
        self.assertFalse(self.pad(ids, inputs))

    def test_odd_ids_get_stock(self):
        ids, inputs = steps.prompt_to_pad([("IMAGE", 2, 5)])
        for odd in (list(ids), array("i", ids), array("q")):
            self.assertFalse(self.pad(odd, inputs))
        self.assertFalse(self.pad(ids, SimpleNamespace(mm_items=[])))


class TestWarmUp(TestCase):
    @pytest.mark.slow
    @pytest.mark.rare
    def test_nothing_is_compiled_after_the_warm_up_image(self):
        done = run_python("-c", COMPILATIONS, setting="off", env={"TORCHDYNAMO_DISABLE": "0"})
        rows = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("LATE")]
        stock = {"qwen2_vl": "1", "qwen2_5_vl": "1", "qwen3_vl": "0", "glm4v": "0"}
        expected = [[family, late, "0", "True"] for family, late in stock.items() for _ in range(2)]
        self.assertEqual(rows, expected, done.stderr[-3000:])
