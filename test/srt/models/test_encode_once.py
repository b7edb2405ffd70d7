"""SGLang's real embedding code, chunk by chunk. The oracle is stock with a cache that holds everything."""

import contextlib
import copy
import functools
import gc
import random
import weakref
from collections import Counter
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import FAMILIES
from support import TestCase, outcome
from support.calls import PeakMemory
from support.prefill import EVERYTHING, batches, fresh, held, prepared


@contextlib.contextmanager
def scheduler(family, setting, cache=0):
    """Counts each item's passes, by its id, and under "patches" those that the tower itself saw."""
    from sglang.srt.managers import mm_schedule

    model, passes, move = prepared(family)[0], Counter(), mm_schedule._move_items_to_device
    mm_schedule.init_mm_embedding_cache(cache)

    def note(items, *args):
        passes.update(map(id, items))
        passes["patches"] -= sum(len(item.feature) for item in items)
        return move(items, *args)

    with (
        parts.setting(setting),
        mock.patch.object(mm_schedule, "_move_items_to_device", note),
        model.visual.register_forward_pre_hook(lambda _, args: passes.update(patches=len(args[0]))),
    ):
        yield passes
    assert passes.pop("patches", 0) == 0, "an encoding went uncounted"


def prefill(family, requests, size):
    return torch.cat([path.embed(prepared(family)[0], *batch) for batch in batches(requests, size)])


class TestEncodeOnce(TestCase):
    def compare(self, family, names, size, cache):
        with scheduler(family, "off", EVERYTHING):
            expected = prefill(family, [fresh(family, name) for name in names], size)
        requests = [fresh(family, name) for name in names]
        with scheduler(family, "off,+encode_once", cache) as passes:
            assert_identical(prefill(family, requests, size), expected)
            self.assertEqual(parts.used(), {"encode_once"})
        self.assertEqual((set(passes.values()), held(*requests)), ({1}, []), (names, size, cache))
        return len(passes), sum(len(inputs.mm_items) for _, inputs in requests)

    @parameterized.expand(product(FAMILIES, ("images", "video", "videos", "both")))
    def test_one_pass_for_every_item(self, family, name):
        for size in (1, 7, 10):
            self.assertEqual(*self.compare(family, [name], size, cache=0))
        with scheduler(family, "off") as passes:
            prefill(family, [fresh(family, name)], 7)
        self.assertGreater(max(passes.values()), 1)

    @parameterized.expand(product(FAMILIES, (False, True)))
    @pytest.mark.slow
    def test_any_batches_and_caches(self, family, per_request):
        """Equal items in several requests, on CUDA's path and on ROCm's, which encodes request by request."""
        rng = random.Random(family)
        with mock.patch("sglang.srt.managers.mm_schedule._is_hip", per_request):
            for cache in (0, 0, 3000, 20000):
                names = ["videos", *rng.choices(list(prepared(family)[1])[:5], k=4)]
                self.compare(family, names, rng.choice([5, 11, 13]), cache)

    @parameterized.expand(product(("qwen2_5_vl", "qwen3_vl"), (-3, 4)))
    def test_a_prefix_that_moves_between_chunks(self, family, shift):
        """The prefix cache can move it on. Moved back, the request needs rows that were not kept."""
        model, outputs = prepared(family)[0], []
        for setting, cache in (("off", EVERYTHING), ("exact", 0)):
            ids, inputs = fresh(family, "video")
            cut = inputs.mm_items[0].offsets[0][0] + 4
            with scheduler(family, setting, cache) as passes:
                path.embed(model, (ids, inputs, 0, cut))
                outputs.append(path.embed(model, (ids, inputs, cut + shift, len(ids))))
        assert_identical(*outputs)
        self.assertEqual((list(passes.values()), held((ids, inputs))), ([1 if shift > 0 else 2], []))


class TestWhatIsHeld(TestCase):
    FAMILY = "qwen3_vl"

    def start(self, setting="exact"):
        """A batch of a whole request and the start of another, and the latter."""
        self.model, self.passes = prepared(self.FAMILY)[0], self.enterContext(scheduler(self.FAMILY, setting))
        other, (ids, inputs) = fresh(self.FAMILY, "images"), fresh(self.FAMILY, "both")
        self.cut = inputs.mm_items[0].offsets[0][0] + 3
        self.first = [(*other, 0, len(other[0])), (ids, inputs, 0, self.cut)]
        return ids, inputs

    def stock_after_the_cut(self, *shifts):
        """In the same batches as the test, since some CPUs round differently when images share a pass."""
        model, (ids, inputs) = prepared(self.FAMILY)[0], fresh(self.FAMILY, "both")
        cut = inputs.mm_items[0].offsets[0][0] + 3
        with scheduler(self.FAMILY, "off", EVERYTHING):
            path.embed(model, (ids, inputs, 0, cut))
            return path.embed(model, *((ids, inputs, cut + shift, len(ids)) for shift in shifts))

    def test_only_the_rest_of_the_item_in_memory_of_its_own(self):
        request, outputs = self.start(), []
        with self.model.visual.register_forward_hook(lambda _, args, out: outputs.append(weakref.ref(out))):
            path.embed(self.model, *self.first)
        gc.collect()
        [pieces], (first, last) = held(request), request[1].mm_items[0].offsets[0]
        self.assertEqual(sum(map(len, pieces)), last + 1 - first - 3)
        self.assertTrue(all(piece.untyped_storage().nbytes() == piece.nbytes for piece in pieces))
        self.assertEqual([output() for output in outputs], [None])

    def test_used_rows_are_let_go_as_the_prefill_goes_on(self):
        request = self.start()
        path.embed(self.model, *self.first)
        piece = held(request)[0][0]
        first, stop = weakref.ref(piece.untyped_storage()), self.cut + len(piece)
        del piece
        path.embed(self.model, (*request, self.cut, stop))
        self.assertEqual((first(), len(held(request))), (None, 1))

    def test_a_draft_model_keeps_rows_of_its_own(self):
        expected, (ids, inputs) = self.stock_after_the_cut(0), self.start()
        draft, last = copy.copy(self.model), (ids, inputs, self.cut, len(ids))
        path.embed(self.model, (ids, inputs, 0, self.cut))
        with self.model.visual.register_forward_hook(lambda _, args, out: -out):
            path.embed(draft, (ids, inputs, 0, self.cut))
        self.assertEqual(len(held((ids, inputs))), 2)
        assert_identical(path.embed(self.model, last), expected)

    @parameterized.expand([(0,), (EVERYTHING,)])
    def test_peak_memory_rises_by_no_more_than_the_item(self, cache):
        peaks = []
        for setting in ("off", "off,+encode_once"):
            requests = [fresh(self.FAMILY, name) for name in ("video", "videos")]
            with scheduler(self.FAMILY, setting, cache), PeakMemory() as memory:
                rows = prefill(self.FAMILY, requests, len(requests[0][0]) + 30)
            peaks.append(memory.peak)
        tokens = sum(last + 1 - first for item in requests[1][1].mm_items for first, last in item.offsets)
        print(f"peak bytes: stock {peaks[0]}, ours {peaks[1]}; the items have {tokens * rows[0].nbytes}")
        self.assertLessEqual(peaks[1], peaks[0] + tokens * rows[0].nbytes)

    def test_the_rows_of_a_truncated_prompt_go_when_another_request_holds_some(self):
        truncated, later = self.start(), fresh(self.FAMILY, "both")
        path.embed(self.model, *self.first)
        path.embed(self.model, (*later, 0, self.cut))
        self.assertEqual((len(held(truncated)), len(held(later))), (0, 1))

    @parameterized.expand([(-2,), (0,), (2,)])
    def test_two_branches_of_a_session_share_an_item_in_one_batch(self, shift):
        expected, (ids, inputs) = self.stock_after_the_cut(0, shift), self.start()
        path.embed(self.model, (ids, inputs, 0, self.cut))
        self.assertEqual(len(held((ids, inputs))), 1)
        found = path.embed(
            self.model, *((ids, inputs, start, len(ids)) for start in (self.cut, self.cut + shift))
        )
        assert_identical(found, expected)

    def test_a_failed_forward_frees_it(self):
        ids, inputs = self.start()
        path.embed(self.model, *self.first)
        with mock.patch.object(self.model.visual, "forward", side_effect=MemoryError):
            self.assertRaises(MemoryError, path.embed, self.model, (ids, inputs, self.cut, len(ids)))
        self.assertEqual(held((ids, inputs)), [])

    @parameterized.expand([("exact", 0), ("exact,+encode_once", 1)])
    def test_ranks_that_may_differ_get_stock_until_it_is_named(self, setting, expected):
        request, two_ranks = self.start(setting), SimpleNamespace(tp_size=2, nnodes=1)
        with mock.patch("sglang.srt.runtime_context.get_parallel", return_value=two_ranks):
            path.embed(self.model, *self.first)
        self.assertEqual((len(held(request)), "encode_once" in parts.used()), (expected, bool(expected)))

    def test_a_prefill_server_has_it_too(self):
        from sglang.srt.runtime_context import get_disagg

        request = self.start()
        with get_disagg().override(disaggregation_mode="prefill"):
            path.embed(self.model, *self.first)
        self.assertEqual((len(held(request)), "encode_once" in parts.used()), (1, True))

    @parameterized.expand(["evs", "prefetcher", "another_model", "precomputed"])
    def test_others_get_stock(self, case):
        from sglang.srt.managers import mm_schedule
        from sglang.srt.multimodal.evs import EVS

        model = prepared(self.FAMILY)[0]
        ids, inputs = fresh(self.FAMILY, "image")
        [item] = inputs.mm_items
        bases = {"evs": (EVS, type(model)), "another_model": ()}.get(case, (type(model),))

        def get_image_feature(_, items):
            return model.get_image_feature(items)

        methods = {"get_image_feature": get_image_feature} | dict.fromkeys(
            EVS.__abstractmethods__ - {"get_image_feature"}
        )
        owner = object.__new__(type("Model", bases, methods))
        encode = (
            functools.partial(owner.get_image_feature) if case == "prefetcher" else owner.get_image_feature
        )
        if case == "precomputed":
            item.format = type(item.format).PRECOMPUTED_EMBEDDING
        arguments = (encode, [item], [0, 1], [0], [item.offsets[0][0] + 3], [item.offsets], torch.tensor(ids))
        results = []
        for setting in ("off", "off,+encode_once"):
            with scheduler(self.FAMILY, setting):
                results.append(outcome(mm_schedule._get_chunked_prefill_embedding, *arguments))
                self.assertEqual((parts.used(), held((ids, inputs))), (set(), []))
        self.assertEqual(len(results[0][0]), 3)
        assert_identical(*results)
