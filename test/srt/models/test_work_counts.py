"""The count of repeated encoding, and the advice that follows from it, against SGLang's own cache."""

import inspect
import random
import re
from collections import Counter
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath.commands import savings
from sglang_vl_fastpath.commands.remote import Figures
from sglang_vl_fastpath.patcher.metrics import Metric
from sglang_vl_fastpath.scheduler import counting as encoding
from sglang_vl_fastpath.scheduler import figures
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, picture
from support import TestCase, needs_sglang
from support.faults import serving

ROW = 32768  # bytes, as in Qwen3-VL-8B


class Counting(TestCase):
    def setUp(self):
        super().setUp()
        self.counts = Counter()

        def add(metric, amount=1, *labels):
            self.counts[metric._arguments[0].removeprefix("sglang_vl_fastpath_"), *labels] += amount

        self.enterContext(mock.patch.object(Metric, "add", add))


@needs_sglang
class TestEncoding(Counting):
    def serve(self, traffic, megabytes):
        """The items that miss SGLang's embedding cache of that size, and the advice after them."""
        from sglang.srt.mem_cache.multimodal_cache import EmbeddingResult, MultiModalStaticCache

        cache, history, misses = MultiModalStaticCache(megabytes << 20), encoding.History(4, ROW), 0
        self.counts.clear()
        for key, rows in traffic:
            if cache.get_single(key) is None:
                misses += 1
                history.note("image", key, rows, 4 * rows)
                cache.set(
                    key, EmbeddingResult(embedding=torch.empty(rows, ROW, dtype=torch.uint8, device="meta"))
                )
        lines = [f"embedding_cache_bytes {megabytes << 20}"]
        lines += [
            f"{name}_total {self.counts[name, 'image']}"
            for name in ("patches_encoded", "patches_encoded_again")
        ]
        for size in figures.CACHE_SIZES_MB:
            lines.append(
                f'patches_reachable_total{{cache_mb="{size}"}} {self.counts["patches_reachable", str(size)]}'
            )
        scraped = Figures("".join(f"sglang_vl_fastpath_{line}\n" for line in lines))
        return misses, list(savings._embedding_cache(scraped, {"mm_feature_transport": "cuda_ipc"}))

    @parameterized.expand([(1, 0), (8, 0), (8, 100), (20, 100)])
    def test_the_advised_size_spares_the_repeats_and_a_quarter_of_it_does_not(self, agents, present):
        rng = random.Random(0)
        rows = {(agent, shot): rng.randint(700, 1100) for agent in range(agents) for shot in range(12)}
        windows = (
            (agent, range(max(step - 2, 0), step + 1)) for step in range(12) for agent in range(agents)
        )
        traffic = [((agent, shot), rows[agent, shot]) for agent, shots in windows for shot in shots]
        misses, [change] = self.serve(traffic, present)
        size = int(re.fullmatch(r"SGLANG_VLM_CACHE_SIZE_MB=(\d+) .* cuda_ipc", change.setting)[1])
        self.assertEqual((misses, self.serve(traffic, size)), (len(traffic), (len(rows), [])))
        self.assertGreater(self.serve(traffic, size // 4)[0], len(rows))

    def test_a_videos_slices_are_one_pass(self):
        history = encoding.History(4, ROW)
        for again in (0, 4000):
            for patches in (1600, 1600, 800):
                history.note("video", "key", 1000, patches)
            self.assertEqual(self.counts["patches_encoded_again", "video"], again)
        self.assertAlmostEqual(self.counts["tower_passes", "video"], 2)
        self.assertEqual(self.counts["patches_reachable", "32"], 4000)

    def test_sglang_never_reads_its_host_tier(self):
        """The advice says so. Once a release does read it, work out a size for it."""
        from sglang.srt.managers import mm_schedule
        from sglang.srt.mem_cache import multimodal_cache

        uses = re.findall(
            r"host_tier\.(\w+)", inspect.getsource(multimodal_cache) + inspect.getsource(mm_schedule)
        )
        self.assertLessEqual(set(uses), {"spill", "py"})


class TestAdvice(TestCase):
    USUAL = {
        'info{mode="on",role="http"}': 1,
        'patch_applied{patch="media_cache"}': 1,
        **{
            f'{name}_seconds_total{{kind="{kind}"}}': 0
            for name in ("prepare", "saved")
            for kind in figures.KINDS
        },
        **{f'patches_reachable_total{{cache_mb="{size}"}}': 0 for size in figures.CACHE_SIZES_MB},
        'patches_encoded_total{kind="image"}': 8000,
        'patches_encoded_again_total{kind="image"}': 0,
        "cache_misses_total": 100,
        "cache_budget_bytes": 1 << 30,
    }.items()
    FAR = {
        'patches_encoded_again_total{kind="image"}': 7200,
        'patches_reachable_total{cache_mb="8192"}': 7200,
    }.items()

    @parameterized.expand(
        [
            ({}, {"tp_size": 8}, "0 of its 1,000 patches(?s:.*)No setting would save"),
            ({"cache_misses_total": 1}, {}, "Too little media"),
            ({}, {"language_only": True}, "Encoder servers"),
            ({'patch_applied{patch="media_cache"}': None}, {}, "Try the media cache"),
            ({"cache_repeated_misses_total": 99}, {}, "CACHE_MB=2048\n.*had no room"),
            ({"cache_repeated_misses_total": 50}, {"mm_feature_transport": "cuda_ipc"}, "No setting"),
            ({"cache_evictions_total": 9000}, {}, "Leave SGLANG_VL_FASTPATH_CACHE_MB"),
            (FAR, {}, "CACHE_SIZE_MB=8192 "),
            (FAR, {"rl_on_policy_target": "fsdp"}, "No setting"),
            (
                FAR,
                {"mm_feature_transport": "cuda_ipc", "max_running_requests": 512},
                "CACHE_MB=3072 --mm-feature",
            ),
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

    def test_without_the_cache_the_time_is_counted_too(self):
        with serving("qwen3_vl", "on,-media_cache") as processor:
            processor.prepared([encode_image(picture(280, 280))], [gif_clip(112, 112, 8)])
        self.assertTrue(self.counts["prepare_seconds", "image"] and self.counts["prepare_seconds", "video"])
