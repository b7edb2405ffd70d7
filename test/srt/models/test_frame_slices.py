"""A video goes through the tower in slices. The oracle is stock, which encodes it whole."""

import contextlib
import copy
import random
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from sglang_vl_fastpath.scheduler.embedding import frame_slices
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, assert_within_rounding, distance
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from support import TestCase
from support.prefill import EVERYTHING, SPANNING, batches, fresh, held, prepared

SLICES = "off,+encode_once,+frame_slices,+byte_pixels,+qwen_pixels,+glm_pixels"
SLICED = [family for family in TOWERS if family not in SPANNING]


@contextlib.contextmanager
def scheduler(family, setting, cache=0):
    """Lists the tokens of each call of the tower."""
    from sglang.srt.managers import mm_schedule

    tower, calls = prepared(family)[0].visual, []
    mm_schedule.init_mm_embedding_cache(cache)
    with (
        parts.setting(setting),
        tower.register_forward_pre_hook(lambda _, args: calls.append(len(args[0]) // 4)),
    ):
        yield calls


def request(family, name, sender="on"):
    return fresh(family, name, sender)


def embed(family, *chunks):
    return path.embed(prepared(family)[0], *chunks)


def whole(family, name):
    with scheduler(family, "off"):
        ids, inputs = fresh(family, name)
        return embed(family, (ids, inputs, 0, len(ids)))


def positions(sent):
    return [at for item in sent[1].mm_items for first, last in item.offsets for at in range(first, last + 1)]


def step_of(sent):
    return max(h * w // 4 for item in sent[1].mm_items for _, h, w in item.video_grid_thw.tolist())


class SlicesTestCase(TestCase):
    def assert_same(self, ours, stock):
        """Row by row, since a CPU's products may round by their size too. A wrong row is at about 1."""
        self.assertEqual((ours.shape, ours.dtype), (stock.shape, stock.dtype))
        self.assertLess(max(map(distance, ours, stock)), 0.1)


class TestSlices(SlicesTestCase):
    @parameterized.expand(product(sorted(FAMILIES.keys() - SPANNING), ("long", "two sizes"), ("on", "off")))
    def test_one_pass_in_bounded_calls(self, family, name, sender):
        expected = whole(family, name)
        for size in (3, 16):
            sent, rows = request(family, name, sender), []
            with scheduler(family, SLICES) as calls:
                for batch in batches([sent], size):
                    rows.append(embed(family, *batch))
                    kept = [piece for pieces in held(sent) for piece in pieces]
                    room = sum(piece.untyped_storage().nbytes() // piece[0].nbytes for piece in kept)
                    self.assertLess(room, step_of(sent))
                self.assertLessEqual({"frame_slices", *["byte_pixels"] * (sender == "on")}, parts.used())
            self.assert_same(torch.cat(rows), expected)
            self.assertEqual((sum(calls), held(sent)), (len(positions(sent)), []))
            self.assertLessEqual(max(calls), size + 2 * step_of(sent))

    @parameterized.expand(SLICED)
    def test_it_is_within_rounding(self, family):
        def rows(model, setting, size):
            sent = request(family, "long", "off")
            with scheduler(family, setting):
                return torch.cat([path.embed(model, *batch) for batch in batches([sent], size)])

        half = prepared(family)[0]
        full = prepared.__wrapped__(family)[0].float()
        for model in (full, half):
            assert_within_rounding(
                rows(model, SLICES, 16), rows(model, "off", 1 << 20), rows(full, "off", 1 << 20)
            )

    @parameterized.expand(SLICED)
    @pytest.mark.slow
    def test_any_batches_and_caches(self, family):
        rng = random.Random(family)
        for cache in (0, 3000, 20000, EVERYTHING):
            names = ["long", *rng.choices(list(prepared(family)[1]), k=5)]
            expected = torch.cat([whole(family, name) for name in names])
            sent = [request(family, name, rng.choice(["on", "off"])) for name in names]
            with scheduler(family, SLICES, cache) as calls:
                rows = [embed(family, *batch) for batch in batches(sent, rng.choice([5, 13, 40]))]
            self.assert_same(torch.cat(rows), expected)
            self.assertLessEqual(sum(calls), sum(len(positions(one)) for one in sent))
            self.assertEqual(held(*sent), [])

    @parameterized.expand(product(SLICED, (0, EVERYTHING)))
    def test_frames_that_the_prefix_cache_has_are_not_encoded(self, family, cache):
        expected, sent = whole(family, "long"), request(family, "long")
        start = positions(sent)[-2 * step_of(sent) + 1]
        with scheduler(family, SLICES, cache) as calls:
            self.assert_same(embed(family, (*sent, start, len(sent[0]))), expected[start:])
        self.assertEqual(calls, [2 * step_of(sent)])

    @parameterized.expand(product(SLICED, ("long", "two sizes")))
    def test_the_embedding_cache_gets_a_video_that_fits_under_stocks_key(self, family, name):
        expected, sent = whole(family, name), request(family, name, "off")
        with scheduler(family, SLICES, EVERYTHING) as calls:
            for size in (7, 11, 1 << 20):  # the last is stock's own way
                rows = [embed(family, *batch) for batch in batches([request(family, name, "off")], size)]
                self.assert_same(torch.cat(rows), expected)
        self.assertEqual(sum(calls), len(positions(sent)))

    @parameterized.expand(SLICED)
    def test_a_video_is_found_behind_one_that_the_prefix_cache_has(self, family):
        expected, sent = whole(family, "two sizes"), [request(family, "two sizes") for _ in range(4)]
        start = sent[0][1].mm_items[0].offsets[-1][1] + 1
        with scheduler(family, SLICES, EVERYTHING) as calls:
            for one in sent[:3]:
                self.assert_same(embed(family, (*one, start, len(one[0]))), expected[start:])
            self.assert_same(embed(family, (*sent[3], 0, len(sent[3][0]))), expected)
        self.assertEqual(sum(calls), len(positions(sent[0])))

    @parameterized.expand(product(SLICED, (16, 50)))
    def test_four_questions_at_once_take_one_pass(self, family, size):
        expected, sent = whole(family, "long"), [request(family, "long") for _ in range(4)]
        with scheduler(family, SLICES, EVERYTHING) as calls:
            rows = [embed(family, *batch) for batch in batches(sent, size)]
        self.assert_same(torch.cat(rows), torch.cat([expected] * 4))
        self.assertEqual(sum(calls), len(positions(sent[0])))

    @parameterized.expand(SLICED)
    def test_without_chunks_the_budget_holds(self, family):
        expected = torch.cat([whole(family, name) for name in ("long", "two sizes")])
        sent = [request(family, name) for name in ("long", "two sizes")]
        with scheduler(family, SLICES) as calls, mock.patch.object(frame_slices, "BUDGET", 10):
            self.assert_same(embed(family, *((*one, 0, len(one[0])) for one in sent)), expected)
        self.assertEqual(sum(calls), sum(len(positions(one)) for one in sent))
        self.assertLessEqual(max(calls), 10 + 2 * max(map(step_of, sent)))

    def test_many_requests_that_each_need_a_little_of_a_step(self):
        sent = [request("qwen3_vl", "long") for _ in range(8)]
        step = step_of(sent[0])
        starts = [positions(one)[place * step + 1] for place, one in enumerate(sent)]
        expected = whole("qwen3_vl", "long")[starts]
        with scheduler("qwen3_vl", SLICES) as calls:
            self.assert_same(
                embed("qwen3_vl", *((*one, at, at + 1) for one, at in zip(sent, starts))), expected
            )
        self.assertLessEqual(max(calls), len(sent) + 2 * step)

    @parameterized.expand(product(("qwen2_vl", "qwen3_vl"), (-9, -1, 2, 30), (0, EVERYTHING)))
    def test_a_prefix_that_moves_and_samples_that_share_an_item(self, family, shift, cache):
        expected, sent = whole(family, "long"), request(family, "long")
        cut = positions(sent)[2 * step_of(sent) + 2]
        starts = (cut + shift, cut, cut + shift)
        with scheduler(family, SLICES, cache) as calls:
            embed(family, (*sent, 0, cut))
            found = embed(family, *((*sent, start, len(sent[0])) for start in starts))
        self.assert_same(found, torch.cat([expected[start:] for start in starts]))
        self.assertLessEqual(sum(calls), 2 * len(positions(sent)))

    @parameterized.expand(TOWERS)
    def test_exact_and_a_tower_that_spans_frames_keep_the_single_call(self, family):
        for setting in ("exact", *["on"] * (family in SPANNING)):
            sent = request(family, "long", "off")
            with scheduler(family, setting) as calls:
                for batch in batches([sent], 16):
                    embed(family, *batch)
                self.assertNotIn("frame_slices", parts.used())
            self.assertEqual(calls, [len(positions(sent))])


class TestWhatIsHeld(SlicesTestCase):
    FAMILY = "qwen3_vl"

    def start(self, cache=0, setting=SLICES):
        self.expected, sent = whole(self.FAMILY, "long"), request(self.FAMILY, "long")
        self.cut = positions(sent)[step_of(sent) + 1]
        self.calls = self.enterContext(scheduler(self.FAMILY, setting, cache))
        return sent

    @parameterized.expand([(0,), (EVERYTHING,)])
    def test_a_draft_model_has_its_own_tower_and_stocks_cache(self, cache):
        sent, model = self.start(cache), prepared(self.FAMILY)[0]
        draft, rows = copy.copy(model), []
        for [chunk] in batches([sent], self.cut):
            rows.append(path.embed(model, chunk))
            with model.visual.register_forward_hook(lambda _, args, out: -out):
                drafted = path.embed(draft, chunk)
            if cache:  # where stock gives it the target's rows too
                assert_identical(drafted, rows[-1])
        self.assert_same(torch.cat(rows), self.expected)
        self.assertEqual(sum(self.calls), len(positions(sent)) * (1 if cache else 2))

    @parameterized.expand(product((0, EVERYTHING), ("failure", "another request")))
    def test_it_is_let_go(self, cache, cause):
        sent = self.start(cache)
        embed(self.FAMILY, (*sent, 0, self.cut))
        self.assertEqual(len(held(sent)), 1)
        if cause == "failure":
            with mock.patch.object(prepared(self.FAMILY)[0].visual, "forward", side_effect=MemoryError):
                self.assertRaises(MemoryError, embed, self.FAMILY, (*sent, self.cut, len(sent[0])))
        else:
            embed(self.FAMILY, (*request(self.FAMILY, "video"), 0, self.cut))
        self.assertEqual(held(sent), [])

    def test_ranks_that_may_differ_get_the_single_call(self):
        sent = self.start(setting="on")
        with mock.patch(
            "sglang.srt.runtime_context.get_parallel", return_value=SimpleNamespace(tp_size=2, nnodes=1)
        ):
            embed(self.FAMILY, (*sent, 0, self.cut))
        self.assertEqual(self.calls, [len(positions(sent))])

    def test_a_tower_with_a_forward_of_its_own_gets_the_single_call(self):
        sent, tower = self.start(), prepared(self.FAMILY)[0].visual
        kind = type(tower)
        tower.__class__ = type(
            "Other", (kind,), {"forward": lambda *args, **kwargs: kind.forward(*args, **kwargs)}
        )
        self.addCleanup(setattr, tower, "__class__", kind)
        embed(self.FAMILY, (*sent, 0, self.cut))
        self.assertEqual(self.calls, [len(positions(sent))])

    @parameterized.expand([(0,), (EVERYTHING,)])
    def test_branches_of_a_session_that_share_only_their_first_video(self, cache):
        expected = whole(self.FAMILY, "other videos")
        first, second = (request(self.FAMILY, name) for name in ("videos", "other videos"))
        second[1].mm_items[0] = first[1].mm_items[0]
        cut, end = first[1].mm_items[1].offsets[1][0] + 1, len(first[0])
        start = second[1].mm_items[1].offsets[0][0] if cache else cut
        with scheduler(self.FAMILY, SLICES, cache):
            embed(self.FAMILY, (*first, 0, cut))
            found = embed(self.FAMILY, (*first, cut, end), (*second, start, end))
        self.assert_same(found[end - cut :], expected[start:])

    def test_vit_graph_mode_gets_the_single_call(self):
        sent = self.start()
        with mock.patch.object(frame_slices, "is_in_vit_graph_mode", return_value=True):
            embed(self.FAMILY, (*sent, 0, self.cut))
        self.assertEqual(self.calls, [len(positions(sent))])
