"""The counts of saved and repeated work, and the advice that follows from them."""

import os
import time
from collections import Counter
from unittest import mock

from parameterized import parameterized

from sglang_vl_fastpath.catalog import summary
from sglang_vl_fastpath.commands import savings
from sglang_vl_fastpath.commands.remote import Figures
from sglang_vl_fastpath.scheduler import metrics
from sglang_vl_fastpath.scheduler.embedding import tower_work
from sglang_vl_fastpath.telemetry.metrics import Metric
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, picture
from support import TestCase, needs_sglang
from support.faults import process, serving


class Counting(TestCase):
    def setUp(self):
        super().setUp()
        self.counts = Counter()

        def add(metric, amount=1, *labels):
            self.counts[metric._arguments[0].removeprefix("sglang_vl_fastpath_"), *labels] += amount

        self.enterContext(mock.patch.object(Metric, "add", add))


class TestEncoding(Counting):
    def test_a_videos_slices_are_one_pass(self):
        history = tower_work.History(4)
        for again in (0, 4000):
            for patches in (1600, 1600, 800):
                history.note("video", "key", 1000, patches)
            self.assertEqual(self.counts["patches_encoded_again", "video"], again)
        self.assertAlmostEqual(self.counts["tower_passes", "video"], 2)


def missed(cause, count=50):
    return {f'cache_misses_by_cause_total{{cause="{cause}"}}': count}


class TestAdvice(TestCase):
    """`test/servers/test_savings.py` follows each piece on a server."""

    USUAL = {
        'info{mode="on",role="http"}': 1,
        'patch_applied{patch="media_cache"}': 1,
        **{
            f'{name}_seconds_total{{kind="{kind}"}}': 0
            for name in ("prepare", "saved")
            for kind in metrics.KINDS
        },
        'patches_encoded_total{kind="image"}': 8000,
        'patches_encoded_again_total{kind="image"}': 0,
        "cache_misses_total": 100,
        "cache_budget_bytes": 1000 << 20,
    }.items()

    @parameterized.expand(
        [
            ({}, {"tp_size": 8}, "0 of its 1,000 image patches(?s:.*)nothing to advise:"),
            ({"cache_misses_total": 1}, {}, "too little media"),
            ({}, {"language_only": True}, "Encoder servers"),
            ({'patch_applied{patch="media_cache"}': None}, {}, "cache is off(?s:.*)nothing to advise"),
            (missed("no_room") | {"cache_lost_bytes": 400 << 20}, {}, "no room(?s:.*)CACHE_MB=1500\n"),
            (missed("evicted", 1) | {"cache_lost_bytes": 1 << 20}, {}, "nothing to advise"),
            (missed("not_kept"), {}, "first sight(?s:.*)nothing to advise"),
            (
                {'faults_total{fix="deep_grey"}': 2, 'faults_total{fix="video_time"}': 1200},
                {},
                "video_time: 1,200\n  deep_grey: 2",
            ),
            ({"cache_evictions_total": 9000}, {}, "nothing to advise"),
        ]
    )
    def test_what_it_says(self, changes, settings, expected):
        samples = dict(self.USUAL) | dict(changes)
        text = "".join(
            f"sglang_vl_fastpath_{name} {value}\n" for name, value in samples.items() if value is not None
        )
        self.assertRegex(savings.render(Figures(text), settings), expected)


@needs_sglang
class TestPreparing(Counting):
    @parameterized.expand(["qwen2_5_vl", "qwen3_vl", "glm4v"])
    def test_a_hit_saves_what_its_item_cost(self, family):
        images, clip = [encode_image(picture(side, side)) for side in (280, 560)], gif_clip(112, 112, 8)
        with serving(family, "on") as processor:
            for media, kind in (((images, []), "image"), (([], [clip]), "video")):
                self.counts.clear()
                processor.prepared(*media)
                cost = self.counts["prepare_seconds", kind]
                self.assertEqual((cost > 0, self.counts["fast_calls", "media_cache"]), (True, 0))
                processor.prepared(*media)
                self.assertAlmostEqual(self.counts["saved_seconds", kind], cost)
                self.assertEqual(
                    (self.counts["prepare_seconds", kind], self.counts["fast_calls", "media_cache"]),
                    (cost, 1),
                )

    def test_items_that_are_prepared_together_cost_no_more_than_their_request(self):
        pages = [encode_image(picture(1200, 900, seed), "PNG") for seed in range(12)]
        with serving("qwen2_5_vl", "on") as processor:
            start = time.perf_counter()
            process(processor, processor.family.prompt(len(pages)), pages)
            elapsed = time.perf_counter() - start
            process(processor, processor.family.prompt(len(pages)), pages)
        self.assertTrue(0 < self.counts["saved_seconds", "image"] <= elapsed)
        self.assertEqual(self.counts["stock_calls", "qwen3_image_mrope"], 0, "which is not for this model")

    @parameterized.expand(
        [
            ("on,strict,-early_hash", "on"),
            ("on,-fixes", "on,-fixes"),
            ("exact,+fixes", "exact,+fixes"),
            ("-fixes,+deep_grey,-own_ids", "on,-fixes,+deep_grey"),
        ]
    )
    def test_the_mode_says_which_fixes_are_on(self, setting, expected):
        with parts.setting(setting):
            self.assertEqual(summary.mode_in_force(), expected)

    def test_an_idle_item_is_erased_without_any_request(self):
        image = encode_image(picture(400, 400))
        self.enterContext(mock.patch.dict(os.environ, SGLANG_VL_FASTPATH_CACHE_SECONDS="1"))
        with serving("qwen3_vl", "on") as processor:
            processor.prepared([image])
            for _ in range(600):
                if not processor.cache.store.size:
                    break
                time.sleep(0.1)
            processor.prepared([image])
        self.assertEqual(self.counts["cache_misses_by_cause", "expired"], 1)

    def test_a_miss_is_counted_by_its_cause_and_a_broken_file_by_none(self):
        small, large = (
            [encode_image(picture(400, 400, seed)) for seed in range(3)],
            encode_image(picture(900, 900)),
        )
        with (
            mock.patch.dict(os.environ, SGLANG_VL_FASTPATH_CACHE_MB="1"),
            serving("qwen3_vl", "on") as processor,
        ):
            for image in (small[0][:3000],) * 3:
                self.assertRaises(ValueError, processor.prepared, [image])
            self.assertFalse([key for key in +self.counts if key[0].startswith("cache_")])
            for image in (*small, small[0], large, large):
                processor.prepared([image])
        causes = {key[1]: n for key, n in self.counts.items() if key[0] == "cache_misses_by_cause"}
        self.assertEqual(causes, {"new": 4, "evicted": 1, "no_room": 1})

    def test_without_the_cache_the_time_is_counted_too(self):
        with serving("qwen3_vl", "on,-media_cache") as processor:
            processor.prepared([encode_image(picture(280, 280))], [gif_clip(112, 112, 8)])
        self.assertTrue(self.counts["prepare_seconds", "image"] and self.counts["prepare_seconds", "video"])
