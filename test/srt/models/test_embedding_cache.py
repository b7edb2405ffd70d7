"""Embeddings that are kept in host memory, and all that must drop them or SGLang's own."""

import contextlib
import copy
import functools
import os
import random
import time
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath.common import cache_limits
from sglang_vl_fastpath.common.item_marks import KEEP
from sglang_vl_fastpath.scheduler.embedding import cache as embedding_cache
from sglang_vl_fastpath.scheduler.embedding import ranks
from sglang_vl_fastpath.scheduler.embedding.host_rows import HostRows, upload
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, distance
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, picture
from support import TestCase
from support.faults import process, serving
from support.prefill import EVERYTHING, SMALL, batches, clip

UPDATES = [f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")]


@functools.cache
def shot(seed):
    return encode_image(picture(128, 96, seed))


class Server:
    def __init__(self, processor):
        self.processor, self.model, self.rows = processor, path.build_model(processor), 0
        self.model.visual.register_forward_hook(self.count)

    def count(self, tower, args, rows):
        self.rows += len(rows)

    def sent(self, images=(), videos=(), **fields):
        prompt = self.processor.family.prompt(len(images), len(videos))
        return path.deliver(self.processor, process(self.processor, prompt, images, videos, **fields))

    def prefill(self, *requests, chunk=EVERYTHING):
        """The language model's input, and the rows that the tower made for it."""
        before = self.rows
        found = torch.cat([path.embed(self.model, *batch) for batch in batches(requests, chunk)])
        return found, self.rows - before

    def with_a_kept_image(self):
        """Its rows."""
        self.sent([shot(0)])
        return self.prefill(self.sent([shot(0)]))[1]


@contextlib.contextmanager
def server_for(family, setting="on", cache=0):
    parts.start_ranks()
    from sglang.srt.managers import mm_schedule

    config = {"image": SMALL, "video": {} if family == "glm4v" else {"min_pixels": 3136}}
    with serving(family, setting, mm_process_config=config) as processor:
        mm_schedule.init_mm_embedding_cache(cache)
        embedding_cache.clear()
        yield Server(processor)


class TestKeptEmbeddings(TestCase):
    @parameterized.expand(product(TOWERS, (EVERYTHING, 7)))
    def test_three_agents_encode_each_screenshot_once_but_for_their_first(self, family, chunk):
        windows = [range(max(end - 3, 0), end) for end in range(1, 7)]
        turns = [[shot(6 * agent + step) for step in window] for window in windows for agent in range(3)]
        with server_for(family, "on,-embedding_cache") as server:
            expected = [server.prefill(server.sent(turn)) for turn in turns]
        with server_for(family) as server:
            found = [server.prefill(server.sent(turn), chunk=chunk) for turn in turns]
            self.assertIn("embedding_cache", parts.used())
        each = expected[0][1]
        self.assertEqual([sum(rows for _, rows in side) / each for side in (expected, found)], [45, 21])
        for (ours, _), (theirs, _) in zip(found, expected):
            self.assertLess(max(map(distance, ours, theirs)), 0.1)

    @parameterized.expand(product(TOWERS, ("on", "on,-byte_pixels,-chat_prefix")))
    def test_a_video_in_slices_gives_the_towers_bits_in_any_chunks(self, family, setting):
        media = [shot(0)], [clip(96, 64, 24, fps=2)]
        with server_for(family, setting) as server:
            server.sent(*media)
            made, rows = server.prefill(server.sent(*media), chunk=13)
            for chunk in (5, 29, EVERYTHING):
                assert_identical(server.prefill(server.sent(*media), chunk=chunk), (made, 0))
        self.assertGreater(rows, 50)

    def test_traffic_that_does_not_return_keeps_nothing(self):
        with server_for("qwen3_vl") as server:
            server.prefill(*(server.sent([shot(seed)]) for seed in range(3)))
            self.assertEqual((embedding_cache.store().size, "embedding_cache" in parts.used()), (0, False))
            server.with_a_kept_image()
            marks = [
                KEEP in server.sent([shot(seed)])[1].mm_items[0].model_specific_data for seed in range(3, 70)
            ]
        self.assertEqual(marks, [True] * 63 + [False] * 4)

    @parameterized.expand(["on", "on,-chat_prefix"])
    def test_salts_and_draft_models_stay_apart(self, setting):
        with server_for("qwen3_vl", setting) as server:
            rows = server.with_a_kept_image()
            found = [
                server.prefill(server.sent([shot(0)], cache_salt=salt))[1] for salt in ("a", "b", "a", None)
            ]
            target, server.model = server.model, copy.copy(server.model)
            self.assertEqual([*found, server.prefill(server.sent([shot(0)]))[1]], [rows, rows, 0, 0, rows])
            self.assertIs(target.visual, server.model.visual)

    def test_what_another_rank_lacks_is_encoded_here_too(self):
        with server_for("qwen3_vl") as server:
            rows = server.with_a_kept_image()
            with mock.patch.object(ranks, "true_on_all", lambda answers: [False] * len(answers)):
                self.assertEqual(server.prefill(server.sent([shot(0)]))[1], rows)

    def test_a_client_cannot_name_a_kept_embedding(self):
        with server_for("qwen3_vl") as server:
            rows = server.with_a_kept_image()
            ids, inputs = server.sent([shot(0)])
            [item] = inputs.mm_items
            forged = server.processor.prepared([shot(1)])["items"][0]
            item.feature, item.format = forged["feature"], type(item.format).PROCESSOR_OUTPUT
            self.assertEqual(server.prefill((ids, inputs))[1], rows)


class TestForgetting(TestCase):
    def after(self, route, setting="on"):
        """Whether the tower runs again. SGLang's own code fails on the empty manager, as an update may."""
        with server_for("qwen3_vl", setting, EVERYTHING) as server:
            server.with_a_kept_image()
            with contextlib.suppress(AttributeError):
                route(server)
            return server.prefill(server.sent([shot(0)]))[1] > 0

    @parameterized.expand(UPDATES)
    def test_every_update_drops_both_caches(self, name):
        from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

        def update(_):
            getattr(SchedulerWeightUpdaterManager, name)(SimpleNamespace(), SimpleNamespace())

        self.assertEqual([self.after(update, setting) for setting in ("off", "on")], [False, True])

    @parameterized.expand(product(("load_lora_adapter", "unload_lora_adapter"), (False, True)))
    def test_a_lora_does_so_if_the_tower_has_one(self, name, on_the_tower):
        from sglang.srt.lora.layers import BaseLayerWithLoRA
        from sglang.srt.managers.scheduler import Scheduler

        def change(server):
            if on_the_tower:
                server.model.visual.adapted = BaseLayerWithLoRA(torch.nn.Linear(1, 1), None)
            worker = SimpleNamespace(model_runner=SimpleNamespace(model=server.model))
            getattr(Scheduler, name)(SimpleNamespace(tp_worker=worker), SimpleNamespace())

        self.assertEqual(self.after(change), on_the_tower)


class TestMixedBatches(TestCase):
    @parameterized.expand(product(TOWERS, (EVERYTHING, 9)))
    def test_precomputed_embeddings_beside_pixels(self, family, chunk):
        def batch(server):
            made = []
            with server.model.visual.register_forward_hook(lambda _, args, rows: made.append(rows)):
                alone = [server.prefill(server.sent([shot(seed)]))[0] for seed in range(3)]
            sent = [server.sent([shot(seed)]) for seed in range(3)]
            [item] = sent[1][1].mm_items
            item.feature, item.precomputed_embeddings = None, made[1]
            return sent, torch.cat(alone)

        with server_for(family, "off") as server:
            self.assertRaises(NotImplementedError, server.prefill, *batch(server)[0])
        for setting in ("exact", "on"):
            with server_for(family, setting) as server:
                sent, expected = batch(server)
                found, _ = server.prefill(*sent, chunk=len(sent[0][0]) + chunk)
                self.assertLess(max(map(distance, found, expected)), 0.1)
                self.assertIn("mixed_batches", parts.used())

    @parameterized.expand(
        [("qwen2_5_vl", "precomputed_embedding"), ("qwen2_5_vl", "processor_output"), ("qwen3_vl", None)]
    )
    def test_each_form_in_which_a_client_sends_them(self, family, form):
        """The last has pixels beside its embedding, under whose hash no one else may find that."""
        with server_for(family, "exact", EVERYTHING) as server:
            [plain] = (result := server.processor.prepared([shot(0)]))["items"]
            grid, [(first, last)] = plain["model_specific_data"], plain["offsets"]
            width = server.model.visual(plain["feature"], grid["image_grid_thw"]).shape[1]
            rows = torch.randn(last + 1 - first, width).bfloat16()
            pixels = {"format": "processor_output", "pixel_values": plain["feature"], **grid}
            given = {
                "precomputed_embedding": {"format": form, "feature": rows, **grid},
                "processor_output": pixels | {"pixel_values": rows},
                None: pixels | {"precomputed_embeddings": rows},
            }[form]

            def sent(item):
                return path.deliver(server.processor, process(server.processor, result["input_ids"], [item]))

            alone = server.prefill(sent(given))[0]
            mixed = server.prefill(sent(given), server.sent([shot(1)]))[0]
            assert_identical(mixed[: len(alone)], alone)
            self.assertGreater(distance(server.prefill(sent(pixels))[0], alone), 0.1)


class TestHostRows(TestCase):
    def test_any_ranges_within_the_budget(self):
        rng, rows = random.Random(0), {key: torch.randn(40, 8).bfloat16() for key in range(6)}
        store, hits = HostRows(3 * rows[0].nbytes, 3600), 0
        for _ in range(500):
            key, (first, stop) = rng.randrange(6), sorted(rng.sample(range(41), 2))
            if runs := store.find(key, first, stop):
                assert_identical(torch.cat(upload(runs, torch.device("cpu"))), rows[key][first:stop])
                hits += 1
            else:
                store.keep(key, first, rows[key][first:stop])
                self.assertTrue(store.find(key, first, stop))
            self.assertLessEqual(store.size, store.budget)
        self.assertGreater(hits, 100)

    def test_an_idle_store_lets_go_of_the_towers_memory_and_then_of_its_own(self):
        store, rows = HostRows(1 << 20, 0.5), torch.ones(8, 8)
        store.keep("item", 0, rows[:2])
        store.to_unpin.join()
        [(_, _, piece)] = store.find("item", 0, 2)
        self.assertEqual(piece.rows.untyped_storage().nbytes(), rows[:2].nbytes)
        deadline = time.monotonic() + 30
        while vars(store._items)["_Cache__data"]:  # a look through its methods would be what drops it
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)

    @parameterized.expand([("", 32 << 30, 2 << 30), ("", 2 << 40, 16 << 30), ("5", 1, 5 << 20)])
    def test_the_budget(self, asked, memory, expected):
        with mock.patch.dict(os.environ, {cache_limits.EMBEDDINGS: asked}):
            self.assertEqual(cache_limits.embedding_budget(memory), expected)
