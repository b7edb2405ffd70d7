"""Media that is sent again, on a GPU, real or pretend."""

import asyncio
import contextlib
import gc
import weakref
from itertools import product
from unittest import mock

import torch
from parameterized import parameterized

from pretend_gpu.ledger import counting
from sglang_vl_fastpath.processor import patchify
from sglang_vl_fastpath.processor.cache import store
from sglang_vl_fastpath.scheduler.embedding import cache as embedding_cache
from sglang_vl_fastpath.scheduler.embedding.host_rows import HostRows, upload
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import TestCase, cuda_ipc, needs_gpu, needs_sglang
from support.cards import this_card
from support.work import counting_work

IMAGES = [encode_image(picture(320, 240, seed)) for seed in range(2)]


@contextlib.contextmanager
def serving(family, setting):
    parts.start_ranks()
    with parts.setting(setting), contextlib.closing(parts.Processor(family)) as processor:
        yield processor


def request(processor, images=(), videos=()):
    return processor.process(processor.family.prompt(len(images), len(videos)), images, videos)


def clip():
    return mp4_clip(160, 96, 8, fps=2)


def uses_ipc(family):
    return this_card() == "h100" and family == "qwen3_vl"


@needs_gpu
@needs_sglang
class TestMediaCache(TestCase):
    @parameterized.expand(TOWERS[1:])
    def test_every_turn_is_stocks(self, family):
        from sglang.srt.managers import mm_schedule

        turns = [(IMAGES[:1], [])] * 2 + [(IMAGES, []), *[([], [clip()])] * 2, *[(IMAGES, [clip()])] * 3]
        results = []
        for setting in ("off", "exact"):
            with serving(family, setting) as processor:
                model = path.build_model(processor)
                mm_schedule.init_mm_embedding_cache(0)
                sent = [path.deliver(processor, asyncio.run(request(processor, *turn))) for turn in turns]
                results.append([(ids, path.embed(model, (ids, inputs, 0, len(ids)))) for ids, inputs in sent])
                hits = processor.cache and processor.cache.hits
        assert_identical(*results)
        self.assertGreaterEqual(hits, 6)

    def ways(self, processor, *turns):
        """How each turn's last item travels. The last turn must cost nothing."""
        cuda_ipc.stop_polling(processor)
        ways = []
        for turn in turns:
            with counting() as on_the_card, counting_work() as work:
                feature = (output := asyncio.run(request(processor, *turn))).mm_items[-1].feature
            ways.append("kept" if hasattr(feature, "is_cpu") and store.segment_of(feature) else "on the card")
            processor.contents(output)
        self.assertEqual([on_the_card[name] for name in ("launches", "bytes", "syncs")], [0, 0, 0])
        self.assertEqual((work["videos opened"], work["features kept"]), (0, 0))
        return ways

    @parameterized.expand(TOWERS[1:])
    def test_a_video_is_kept_at_first_sight_and_an_image_once_media_returns(self, family):
        new, video = "on the card" if uses_ipc(family) else "kept", ([], [clip()])
        with serving(family, "on") as processor:
            self.assertEqual(processor.sglang.keep_mm_features_on_device, uses_ipc(family))
            self.assertEqual(self.ways(processor, video, video), [new, "kept"])
            self.assertEqual(self.ways(processor, *[[IMAGES[:1]]] * 3), [new, new, "kept"])
            self.assertEqual(self.ways(processor, [IMAGES], [IMAGES[1:]]), [new, "kept"])

    def test_images_that_never_return_stay_on_the_card(self):
        with serving("qwen3_vl", "on") as processor:
            for image in IMAGES:
                processor.prepared([image])
            self.assertEqual(processor.cache.store.size == 0, uses_ipc("qwen3_vl"))

    @parameterized.expand(product(TOWERS[1:], ("images", "videos")))
    def test_a_kept_embedding_costs_no_sync_on_either_way(self, family, kind):
        from sglang.srt.managers import mm_schedule

        media, turns = {kind: IMAGES if kind == "images" else [clip()]}, []
        with serving(family, "on") as processor:
            cuda_ipc.stop_polling(processor)
            model, calls = path.build_model(processor), []
            model.visual.register_forward_pre_hook(lambda *_: calls.append(len(turns)))
            mm_schedule.init_mm_embedding_cache(0)
            embedding_cache.clear()
            for _ in range(3):
                ids, inputs = path.deliver(processor, asyncio.run(request(processor, **media)))
                with counting() as counts:
                    turns.append((path.embed(model, (ids, inputs, 0, len(ids))), counts))
                embedding_cache.store().to_unpin.join()
                self.assertEqual(embedding_cache.store().size > 0, len(turns) > 1)
        _, (made, keeping), (found, hitting) = turns
        self.assertEqual(calls, [0, 1])
        assert_identical(found, made)
        for counts in (keeping, hitting):
            self.assertEqual((counts["syncs"], counts["pageable uploads"]), (1, 1), "for the test's own ids")

    def test_a_hit_pins_no_memory(self):
        rows, device = torch.randn(64, 256, device="cuda"), torch.device("cuda")
        kept = HostRows(budget=4 * rows.nbytes, lifetime=60)
        for key in "abc":
            kept.keep(key, 0, rows)
        kept.to_unpin.join()

        def pins_for(key):
            with mock.patch.object(
                torch.Tensor, "pin_memory", autospec=True, side_effect=torch.Tensor.pin_memory
            ) as pin:
                assert_identical(upload(kept.find(key, 0, len(rows)), device), [rows])
            kept.to_unpin.join()
            return pin.call_count

        self.assertEqual(
            [pins_for(key) for key in "cbaac"], [0, 0, 1, 0, 1], "half of the budget stays pinned"
        )

    def test_no_gpu_memory_is_held(self):
        made = []

        def spy(*args, make=patchify.patchify_video):
            made.append(weakref.ref((item := make(*args)).feature.untyped_storage()))
            return item

        with serving("qwen3_vl", "on") as processor, mock.patch.object(patchify, "patchify_video", spy):
            for _ in range(3):
                processor.prepared(videos=[clip()])
            gc.collect()
            self.assertTrue(made and processor.cache.store.size)
            self.assertEqual([storage() for storage in made], [None] * len(made))
            self.assertEqual(cuda_ipc.unreturned_leases(processor), 0)

    def test_eight_clients_cause_one_decode(self):
        async def scenario(processor):
            return await asyncio.gather(*(request(processor, videos=[video]) for _ in range(8)))

        video = mp4_clip(320, 240, 40, fps=2)
        with serving("qwen3_vl", "on") as processor, counting_work() as work:
            first, *others = map(processor.contents, asyncio.run(scenario(processor)))
        assert_identical(others, [first] * 7)
        self.assertEqual(work["videos opened"], 1)
