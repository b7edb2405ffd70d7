"""`get_rope_index` and `get_rope_index_glm4v`."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from parameterized import parameterized

import sglang_vl_fastpath
from sglang_vl_fastpath import ops
from sglang_vl_fastpath.testing import parts, prompts, reference
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.prompts import MODEL_TYPES, Prompt, random_prompt
from support import TestCase, needs_gpu, needs_sglang, outcome, report_times


def ours(prompt):
    return getattr(ops, prompt.function)(**prompt.arguments())


def batch_of(first, second):
    """Two prompts as one call; Qwen's are filled up with text, and GLM's are masked."""
    length = max(len(first.ids), len(second.ids))
    joined = Prompt(
        first.model_type,
        [],
        *(getattr(first, n) + getattr(second, n) for n in ("images", "videos", "seconds")),
    )
    arguments = joined.arguments()
    arguments["input_ids"] = torch.tensor([[7] * (length - len(p.ids)) + p.ids for p in (first, second)])
    if "attention_mask" in arguments:
        masks = [
            F.pad(torch.ones(len(p.ids), dtype=torch.long), (length - len(p.ids), 0)) for p in (first, second)
        ]
        arguments["attention_mask"] = torch.stack(masks)
    return arguments


def damaged(prompt, rng):
    """The prompt's arguments with one thing wrong."""
    special = range(prompts.IMAGE, prompts.VIDEO_END + 1)
    near_media = [i for i, token in enumerate(prompt.ids) if token in special]
    place, grids = rng.choice(near_media), rng.choice([g for g in (prompt.images, prompt.videos) if g])
    match rng.randrange(9):
        case 0:
            prompt.ids[place] = rng.choice([7, *special])
        case 1:
            prompt.ids.insert(rng.choice([0, place, len(prompt.ids)]), rng.choice([7, *special]))
        case 2:
            del prompt.ids[place]
        case 3:
            del prompt.ids[place + 1 :]
        case 4:
            grids.pop()
        case 5:
            grids.append(rng.choice([(1, 2, 2), (0, 2, 2), (-1, 2, 2)]))
        case 6:
            row = list(grids[0])
            row[rng.randrange(3)] += rng.choice([-20, -2, -1, 1, 2])
            grids[0] = row
        case 8:
            return prompt.arguments() | {"input_ids": torch.tensor([prompt.ids], dtype=torch.int32)}
        case 7:
            return prompt.arguments() | {
                "second_per_grid_ts": rng.choice([[], [-1.0] * 99, [float("nan")] * 99])
            }
    return prompt.arguments()


class TestAgainstReference(TestCase):
    @parameterized.expand(MODEL_TYPES)
    def test_random_prompts(self, model_type):
        rng = random.Random(model_type)
        for _ in range(100):
            prompt = random_prompt(model_type, rng)
            assert_identical(ours(prompt), reference.positions(prompt))

    @parameterized.expand(MODEL_TYPES)
    def test_long_video_and_time(self, model_type):
        prompt = Prompt(model_type).text(20).video(128, 20, 32).text(20)
        function, arguments = getattr(ops, prompt.function), prompt.arguments()
        assert_identical(function(**arguments), reference.positions(prompt))
        report_times(model_type, lambda: reference.positions(prompt), lambda: function(**arguments))

    def test_a_result_may_be_written_to(self):
        prompt = Prompt("qwen2_vl").image(4, 4)
        ours(prompt)[0].fill_(-1)
        assert_identical(ours(prompt), reference.positions(prompt))

    def test_a_huge_grid_is_declined_before_it_is_built(self):
        arguments = Prompt("qwen2_vl").image(4, 4).arguments() | {
            "image_grid_thw": torch.tensor([[9, 10**6, 10**6]])
        }
        self.assertRaises(ops.IrregularPrompt, ops.get_rope_index, **arguments)

    @needs_gpu
    def test_ids_on_a_gpu_are_left_to_stock(self):
        arguments = Prompt("qwen2_vl").image(4, 4).arguments()
        arguments["input_ids"] = arguments["input_ids"].cuda()
        self.assertRaises(ops.IrregularPrompt, ops.get_rope_index, **arguments)


@needs_sglang
class TestAgainstStock(TestCase):
    def compare(self, name, calls):
        """Returns how many of the calls took the fast path."""
        function = prompts.sglang_function(name)
        stock = [outcome(function, **arguments) for arguments in calls]
        with parts.setting("exact"):
            assert_identical([outcome(function, **arguments) for arguments in calls], stock)
            return sum(patch.calls for patch in sglang_vl_fastpath.status())

    @parameterized.expand([*MODEL_TYPES, "qwen3_5", "qwen3_5_moe"])
    def test_prompts_and_batches(self, model_type):
        rng = random.Random(model_type)
        samples = [random_prompt(model_type, rng) for _ in range(40)]
        calls = [prompt.arguments() for prompt in samples] + [
            batch_of(*pair) for pair in zip(samples[:20], samples[20:])
        ]
        if model_type != "glm4v":  # where stock takes no int32
            calls += [call | {"input_ids": call["input_ids"].int()} for call in calls[::10]]
        calls += [call | {"attention_mask": None} for call in calls[:5]]
        self.assertEqual(self.compare(samples[0].function, calls), len(calls))

    @parameterized.expand(MODEL_TYPES)
    def test_malformed_prompts_and_grids(self, model_type):
        rng = random.Random(model_type)
        calls = [damaged(random_prompt(model_type, rng), rng) for _ in range(300)]
        self.assertTrue(0 < self.compare(Prompt(model_type).function, calls) < len(calls))

    def test_seconds_of_every_type(self):
        forms = [list, np.array, np.float32]
        forms += [
            lambda v, d=d: torch.tensor(v, dtype=d)
            for d in (torch.float64, torch.bfloat16, torch.half, torch.long)
        ]
        calls = [
            Prompt("qwen2_5_vl").video(300, 2, 2).arguments()
            | {"second_per_grid_ts": form([step]), "tokens_per_second": rate}
            for form in forms
            for step in (0.04, 0.7, 1 / 3, 2.002)
            for rate in (2, 25, 12.5)
        ]
        self.assertEqual(self.compare("get_rope_index", calls), len(calls))

    @parameterized.expand(["paddleocr_vl", "qwen3_omni_moe", "qwen4_exp", "unheard_of"])
    def test_other_model_types_get_stock(self, model_type):
        calls = [Prompt("qwen2_vl").text(2).image(4, 4).arguments() | {"model_type": model_type}]
        self.assertEqual(self.compare("get_rope_index", calls), 0)
