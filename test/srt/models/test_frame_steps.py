"""A list of frames is cached by its time steps. The oracle is the same list as one item."""

import functools

import numpy as np
import pytest
import torch
from parameterized import parameterized

from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, distance
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.local_scheduler import LocalScheduler
from sglang_vl_fastpath.testing.samples import data_url, encode_image, picture
from support import TestCase
from support.faults import process, serving
from support.fixes import features
from support.prefill import SPANNING
from support.work import counting_decodes

STEPPED = [family for family in TOWERS if family not in SPANNING]
SMALL = {"mm_process_config": {"video": {"min_pixels": 3136, "max_pixels": 20000}}}


@functools.cache
def frame(number, width=128):
    return data_url(encode_image(picture(width, 128, number)))


def frames(start, stop):
    return [frame(number) for number in range(start, stop)]


def ask(processor, video, **fields):
    return process(processor, processor.family.prompt(videos=1), [], [video], **fields)


def scheduler_of(processor):
    """A scheduler, and the list that gets the number of frames in each call of its tower."""
    from sglang.srt.managers import mm_schedule

    mm_schedule.init_mm_embedding_cache(0)
    model, encoded = path.build_model(processor), []

    def note(_, args, kwargs):
        encoded.append(2 * int(torch.as_tensor([*args, *kwargs.values()][1])[:, 0].sum()))

    model.visual.register_forward_pre_hook(note, with_kwargs=True)
    return LocalScheduler(processor, model), encoded


class TestFrameSteps(TestCase):
    def test_a_growing_list_pays_only_for_its_new_frames(self):
        self.check_a_growing_list("qwen2_vl")

    @parameterized.expand(STEPPED[1:])
    @pytest.mark.rare
    def test_so_it_does_on_the_other_families(self, family):
        self.check_a_growing_list(family)

    def check_a_growing_list(self, family):
        with serving(family, "on,-frame_steps", **SMALL) as processor:
            whole, _ = scheduler_of(processor)
            whole.take(ask(processor, frames(0, 80)))
        with serving(family, "on", **SMALL) as processor, counting_decodes() as decoded:
            scheduler, encoded = scheduler_of(processor)
            for turn in range(1, 21):
                scheduler.take(ask(processor, frames(0, 4 * turn)))
            self.assertEqual((decoded.call_count, sum(encoded)), (80, 80))
            self.assertIn("frame_steps", parts.used())
        assert_identical(scheduler.positions[-1], whole.positions[-1])
        self.assertLess(max(map(distance, scheduler.rows, whole.rows)), 0.1)  # a wrong row is at about 1

    def test_a_sliding_window_is_encoded_once(self):
        with serving("qwen3_vl", "on", **SMALL) as processor, counting_decodes() as decoded:
            scheduler, encoded = scheduler_of(processor)
            for start in range(0, 20, 2):
                scheduler.take(ask(processor, frames(start, start + 8)))
        # Embeddings are kept once media has returned, so the first window's later steps are encoded twice.
        self.assertEqual((decoded.call_count, sum(encoded)), (26, 26 + 6))

    @parameterized.expand(STEPPED)
    def test_any_mix_of_known_and_new_steps(self, family):
        videos = [
            frames(0, 5),
            frames(0, 6),
            frames(2, 4) + frames(10, 12) + frames(0, 2) + frames(12, 13),
            [frame(0)] * 6,
            [np.asarray(picture(128, 128, number)) for number in range(5)],
        ]

        def results(setting):
            with serving(family, setting, **SMALL) as processor:
                alone = [features(processor.prepared([], [video])) for video in videos * 2]
                self.assertEqual("frame_steps" in parts.used(), setting == "on")
                return alone, features(processor.prepared([frame(50)], [frames(0, 8), frames(4, 10)]))

        assert_identical(results("on"), results("on,-frame_steps"))

    def test_a_step_does_not_take_its_whole_list_along(self):
        with serving("qwen3_vl", "on,-media_cache", **SMALL) as processor:
            for item in ask(processor, frames(0, 8)).mm_items:
                self.assertEqual(item.feature.untyped_storage().nbytes(), item.feature.nbytes)

    def test_what_shapes_a_step_is_in_its_key(self):
        with serving("qwen2_5_vl", "on", **SMALL) as processor:
            asked = [{}, {"cache_salt": "other"}]
            asked += [{"mm_processor_kwargs": options} for options in ({"fps": 1}, {"max_pixels": 4000})]
            hashes = [
                processor.prepared([], [frames(0, 4)], **fields)["items"][0]["hash"] for fields in asked
            ]
            self.assertEqual((len(set(hashes)), processor.cache.hits), (len(asked), 0))

    def test_a_frame_of_another_size_is_refused_beside_known_ones(self):
        with serving("qwen3_vl", "on", **SMALL) as processor:
            wider = [frame(0, 160), frame(1, 160)]
            ask(processor, wider)
            with self.assertRaisesRegex(ValueError, "same size"):
                ask(processor, frames(0, 2) + wider)
