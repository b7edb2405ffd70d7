"""What new media costs on a GPU, real or pretend, with `byte_pixels` and `frame_slices`."""

import asyncio
import contextlib
import functools
from itertools import product

import pytest
import torch
from parameterized import parameterized

from pretend_gpu.ledger import counting
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import TestCase, cuda_ipc, needs_gpu, needs_sglang

IMAGES = [encode_image(picture(320, 240)), encode_image(picture(150, 280, seed=1), "PNG")]


@functools.cache
def media(kind):
    return (IMAGES, []) if kind == "images" else ([], [mp4_clip(160, 96, 8, fps=2)])


@contextlib.contextmanager
def serving(family, setting, **options):
    """Yields the processor, the model, and a list of what the tower has been given."""
    parts.start_ranks()
    from sglang.srt.managers import mm_schedule

    with parts.setting(setting), contextlib.closing(parts.Processor(family, **options)) as processor:
        model, seen = path.build_model(processor), []
        model.visual.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        mm_schedule.init_mm_embedding_cache(0)
        yield processor, model, seen


def deliver(processor, images, videos):
    prompt = processor.family.prompt(len(images), len(videos))
    return path.deliver(processor, asyncio.run(processor.process(prompt, images, videos)))


@functools.cache
def stock_input(family, kind):
    with serving(family, "off") as (processor, model, seen):
        ids, inputs = deliver(processor, *media(kind))
        path.embed(model, (ids, inputs, 0, len(ids)))
        return seen[0]


@needs_gpu
@needs_sglang
class TestNewMedia(TestCase):
    CASES = tuple(product(TOWERS[1:], ("images", "video")))

    @parameterized.expand(CASES)
    def test_a_miss_a_hit_and_a_retraction_give_stocks_input_under_one_identity(self, family, kind):
        expected, prompts = stock_input(family, kind), []
        with serving(family, "on,-fixes,-embedding_cache") as (processor, model, seen):
            for size in (1 << 20, 32, 32):  # an image that stays on the card is first found at the third
                ids, inputs = deliver(processor, *media(kind))
                for _ in range(2):
                    seen.clear()
                    for start in range(0, len(ids), size):
                        path.embed(model, (ids, inputs, start, start + size))
                    assert_identical(torch.cat(seen), expected)
                self.assertEqual({item.feature.dtype for item in inputs.mm_items}, {torch.uint8})
                prompts.append(ids)
            self.assertEqual((prompts, cuda_ipc.unreturned_leases(processor)), (prompts[:1] * 3, 0))
            self.assertTrue(processor.cache.hits)
            self.assertLess(processor.cache.store.size, 1.1 * sum(i.feature.nbytes for i in inputs.mm_items))

    @parameterized.expand(CASES)
    def test_the_card_moves_fewer_bytes_and_the_scheduler_never_waits(self, family, kind):
        def costs(setting):
            with serving(family, f"{setting},-media_cache") as (processor, model, _):
                cuda_ipc.stop_polling(processor)
                for _ in range(2):  # the first uploads the table
                    with counting() as http:
                        ids, inputs = deliver(processor, *media(kind))
                    with counting() as scheduler:
                        path.embed(model, (ids, inputs, 0, len(ids)))
                    for item in inputs.mm_items:  # as a server offloads whatever is on the card after a chunk
                        scheduler["bytes down"] += item.feature.nbytes * item.feature.is_cuda
                return http + scheduler, scheduler, processor.sglang.keep_mm_features_on_device

        (floats, _, stays), (ours, scheduler, _) = costs("on,-byte_pixels"), costs("on")
        share = 1 / 4 if kind == "images" else 1 / 2
        self.assertLessEqual(ours["bytes down"], share * floats["bytes down"])
        self.assertLessEqual(ours["bytes up"], floats["bytes up"])
        self.assertLessEqual(ours["syncs"], floats["syncs"])
        self.assertEqual(
            (scheduler["syncs"], scheduler["pageable uploads"]), (1, 1), "for the test's own ids"
        )
        if stays:
            self.assertLessEqual(ours["launches"], floats["launches"])
            self.assertLess(ours["bytes"], floats["bytes"])

    @pytest.mark.any_card
    def test_an_image_at_glms_limit_which_counts_two_frames(self):
        found, config = [], {"image": {"size": {"shortest_edge": 3136, "longest_edge": 60000}}}
        for setting in ("off", "on"):
            with serving("glm4v", setting, mm_process_config=config) as (processor, model, seen):
                ids, inputs = deliver(processor, IMAGES, [])
                path.embed(model, (ids, inputs, 0, len(ids)))
                found.append(seen)
        self.assertEqual(inputs.mm_items[0].feature.shape[1], 3 * 14 * 14)
        assert_identical(*found)
