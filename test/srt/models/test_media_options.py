"""A request's limits on its media are followed or refused by name, and no fix changes a sound request."""

import hashlib
import random
from itertools import product
from unittest import mock

import numpy as np
import pytest
from parameterized import parameterized
from PIL import Image

from sglang_vl_fastpath.processor.image import sizing
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS, family_named
from sglang_vl_fastpath.testing.parts import grids
from sglang_vl_fastpath.testing.samples import data_url, encode_image, gif_clip, mp4_clip, picture
from support import needs_sglang, outcome
from support.faults import numbered_clip, serving
from support.fixes import FIXES, FixTestCase, makers, png

IMAGE = png(picture(640, 480))
CLIP = mp4_clip(640, 480, 20, fps=2)
GLMS = ("glm4v", "glm46v")


def pixels_of(family, result):
    [[_, height, width]] = grids(result)
    return height * width * family_named(family).patch_size ** 2


@needs_sglang
class TestImages(FixTestCase):
    @parameterized.expand(TOWERS)
    def test_size_as_in_transformers(self, family):
        size = {"shortest_edge": 140000, "longest_edge": 200704}
        with serving(family, "exact,+request_options") as processor:
            for image, fields in product(
                (picture(1280, 960), picture(100, 80)), ({"size": size}, {"images_kwargs": {"size": size}})
            ):
                expected = processor.sglang._processor.image_processor(
                    [image], size=size, return_tensors="pt"
                )
                result = processor.prepared([png(image)], mm_processor_kwargs=fields)
                self.assertEqual(grids(result), expected["image_grid_thw"].tolist())

    @parameterized.expand(TOWERS[1:])
    def test_min_pixels_as_in_qwen_vl_utils(self, family):
        large = makers().fetch_image(
            {"image": picture(100, 80), "min_pixels": 300000}, family_named(family).patch_size
        )
        result = self.fixed(
            "request_options", family, [png(picture(100, 80))], images_config={"min_pixels": 300000}
        )
        assert_identical(
            result["items"][0]["feature"], self.stock(family, [png(large)])["items"][0]["feature"]
        )

    @parameterized.expand(TOWERS[1:])
    def test_limits_past_the_servers_resize_once(self, family):
        options = {"mm_process_config": {"image": {"size": {"shortest_edge": 65536, "longest_edge": 262144}}}}
        image = png(picture(1920, 1080))
        stock = self.stock(family, [image], options=options)
        for asked in ({"max_pixels": 1000000}, {"min_pixels": 10**9}):
            result = self.fixed("request_options", family, [image], options=options, images_config=asked)
            assert_identical(result, stock)

    @parameterized.expand(
        product((0, 64), ({"images_config": {"max_pixels": 100000}}, {"text": "<image> is a tag"}))
    )
    def test_a_wrong_content_hash_is_refused(self, sglangs_cache, fields):
        with serving("qwen3_vl", "on", mm_preprocess_cache_size_mb=sglangs_cache) as processor:
            fields = fields | {"text": processor.family.prompt(1) + fields.get("text", "")}
            right, wrong = (f"sha256:{hashlib.sha256(data).hexdigest()}" for data in (IMAGE, b"another"))
            expected = [[1, 16, 22]] if "images_config" in fields else [[1, 30, 40]]
            self.assertEqual(
                grids(processor.prepared([IMAGE], mm_content_hashes=[right], **fields)), expected
            )
            with self.assertRaisesRegex(ValueError, "hash"):
                processor.prepared([IMAGE], mm_content_hashes=[wrong], **fields)

    @parameterized.expand(product(TOWERS[1:], ("on", "on,-media_cache")))
    def test_many_tiny_images_are_refused_before_any_is_enlarged(self, family, setting):
        images = [png(picture(56, 56, seed)) for seed in range(12)]
        with (
            serving(family, setting) as processor,
            mock.patch.object(sizing, "resize", side_effect=AssertionError),
            self.assertRaisesRegex(ValueError, "enlarged to .* by min_pixels"),
        ):
            processor.prepared(images, images_config={"min_pixels": 12845056})

    def test_one_image_under_several_limits(self):
        limits = {"max_pixels": [100000, None, 200704]}
        result = self.fixed("request_options", "qwen3_vl", [IMAGE] * 3, images_config=limits)
        self.assertEqual(grids(result), [[1, 16, 22], [1, 30, 40], [1, 24, 32]])
        self.assertEqual(len({item["pad_value"] for item in result["items"]}), 3)


@needs_sglang
class TestVideos(FixTestCase):
    @parameterized.expand(TOWERS[1:3])
    def test_as_in_qwen_vl_utils(self, family):
        small = mp4_clip(96, 64, 40, fps=10)
        asked = [(CLIP, {"total_pixels": 2048000}), (CLIP, {"nframes": 6}), (CLIP, {"min_pixels": 400000})]
        asked += [(small, {"nframes": 16}), (small, {"min_pixels": 3136}), (CLIP, {"max_pixels": 150000})]
        with serving(family, "exact,+fixes") as processor:
            for clip, option in asked:
                with self.subTest(option):
                    expected = self.grid_of(family, self.makers_video(family, clip, **option)[0])
                    self.assertEqual(
                        grids(processor.prepared([], [clip], mm_processor_kwargs=option)), expected
                    )

    @parameterized.expand(TOWERS[1:])
    def test_size_counts_as_in_transformers(self, family):
        frames = 1 if family == "qwen2_5_vl" else 20
        size = {"shortest_edge": 4096, "longest_edge": 120000 * frames}
        with serving(family, "exact,+fixes") as processor:
            result = processor.prepared([], [CLIP], mm_processor_kwargs={"size": size})
        self.assertTrue(70000 < pixels_of(family, result) <= 120000)

    @parameterized.expand(GLMS)
    def test_glms_sampling(self, family):
        clip = numbered_clip(100)
        with serving(family, "exact,+request_options") as processor:

            def numbers(**options):
                return self.numbers_of(family, processor.prepared([], [clip], video_config=options))

            self.assertEqual(numbers(nframes=4), [0, 33, 66, 99])
            self.assertEqual(len(numbers(nframes=40)), 40)
            self.assertEqual(len(numbers(fps=1)), 10)
            self.assertEqual(len(numbers(max_frames=7)), 6)
            own = processor.prepared([], [{"url": data_url(clip, "video/mp4"), "fps": 1}])
            self.assertEqual(self.numbers_of(family, own), numbers(fps=1))

    def test_a_loose_max_frames_leaves_glms_frames(self):
        result = self.fixed(
            "request_options", "glm4v", [], [numbered_clip(19)], video_config={"max_frames": 64}
        )
        self.assertEqual(self.numbers_of("glm4v", result), [0, 5, 10, 10])

    @parameterized.expand(TOWERS[1:])
    def test_the_servers_limits_hold(self, family):
        options = {"mm_process_config": {"video": {"max_frames": 8}}}
        more = {"nframes": 20, "total_pixels": 10**12}
        result = self.fixed("request_options", family, [], [CLIP], options=options, video_config=more)
        self.assertEqual(grids(result), grids(self.stock(family, [], [CLIP], options=options)))

    @parameterized.expand(TOWERS[1:])
    def test_a_frame_ends_up_near_its_limit_and_within_it(self, family):
        """Whether it is shrunk, enlarged or thin, and whoever has set the limit."""
        small, thin = mp4_clip(96, 64, 4, fps=2), mp4_clip(1280, 60, 4, fps=2)
        server = {"mm_process_config": {"video": {"max_pixels": 200704, "min_pixels": 100352}}}
        asked = [(small, {"min_pixels": 10**9}, 200704), (thin, {"min_pixels": 10**9}, 200704)]
        asked += [
            (small, {"max_pixels": 90000}, 90000),
            (thin, {"max_pixels": 50000}, 50000),
            (small, {}, 140000),
        ]
        with serving(family, "on", **server) as processor:
            for clip, option, most in asked:
                with self.subTest((option, most)):
                    result = processor.prepared([], [clip], video_config=option)
                    self.assertTrue(most / 2 < pixels_of(family, result) <= most, grids(result))

    def test_a_long_small_clip_is_still_enlarged_on_qwen3(self):
        with serving("qwen3_vl", "on") as processor:
            result = processor.prepared([], [mp4_clip(96, 64, 200, fps=2)])
        self.assertEqual(grids(result), [[100, 18, 26]])

    def test_stocks_own_number_of_frames_is_within_the_servers_rate(self):
        request, options = ([], [numbered_clip(10)]), {"mm_process_config": {"video": {"fps": 2}}}
        result = self.fixed(
            "request_options", "qwen2_vl", *request, options=options, video_config={"nframes": 4}
        )
        assert_identical(result, self.stock("qwen2_vl", *request, options=options))

    @parameterized.expand(TOWERS[1:])
    def test_loosely_spelt_options_are_read_as_they_were_meant(self, family):
        meant = [
            ({"size": {"longest_edge": None, "shortest_edge": None}, "max_pixels": 0}, {}),
            ({"fps": 0, "max_frames": -1, "min_pixels": -1, "total_pixels": ""}, {}),
            ({"fps": "1", "max_pixels": "150000"}, {"fps": 1, "max_pixels": 150000}),
            ({"max_frames": 1}, {"max_frames": 2}),
            ({"size": {"height": 336, "width": "448"}}, {"max_pixels": 336 * 448}),
            (
                {"resized_height": "336", "resized_width": 448.0},
                {"resized_height": 336, "resized_width": 448},
            ),
            ({"video_start": 0, "video_end": None}, {}),
            ({"size": [336, 448], "min_frames": 2}, {"max_pixels": 336 * 448}),
            ({"size": 384}, {"max_pixels": 384 * 384}),
            ({"size": {"max_pixels": 150000}}, {"max_pixels": 150000}),
        ]
        request = [IMAGE], [mp4_clip(640, 480, 8, fps=2)]
        with serving(family, "on") as processor:
            usual = grids(processor.prepared(*request))
            for loose, exact in meant:
                with self.subTest(loose):
                    found, expected = (
                        processor.prepared(*request, mm_processor_kwargs=one) for one in (loose, exact)
                    )
                    assert_identical(found, expected)
                    self.assertEqual(grids(found) == usual, not exact)

    @parameterized.expand(TOWERS[2:])
    def test_other_options_are_refused_by_name(self, family):
        wrong = [
            {"size": "large"},
            {"size": {"depth": 5}},
            {"size": {"longest_edge": "x"}},
            {"size": [1, 2, 3]},
            {"nframes": "all"},
            {"video_start": "soon"},
            {"video_end": float("nan")},
            {"resized_height": 336},
            {"resized_height": "x", "resized_width": 448},
            {"resized_height": 28, "resized_width": 28000},
            {"video_metadata": {"fps": 30}},
            {"video_metadata": {"duration": 3}},
        ]
        with serving(family, "on") as processor:
            for option in wrong:
                with self.subTest(option), self.assertRaisesRegex(ValueError, next(iter(option))):
                    processor.prepared([], [gif_clip(64, 64, 4)], mm_processor_kwargs=option)
            processor.prepared([IMAGE], mm_processor_kwargs={"video_start": 2})


@needs_sglang
class TestGlmServerLimits(FixTestCase):
    @parameterized.expand(product(GLMS, ("image", "video")))
    def test_max_pixels_holds_for_one_frame(self, family, kind):
        options = {"mm_process_config": {kind: {"max_pixels": 200704, "min_pixels": 3136}}}
        media = ([IMAGE], []) if kind == "image" else ([], [CLIP])
        pixels = pixels_of(family, self.fixed("glm_server_limits", family, *media, options=options))
        self.assertTrue(140000 < pixels <= 200704, pixels)
        with serving(family, "on", **options) as processor:
            for asked, most in ((10**7, pixels), (100000, 100000)):
                result = processor.prepared(*media, mm_processor_kwargs={"max_pixels": asked})
                self.assertTrue(most // 2 < pixels_of(family, result) <= most)
        with serving(family, "on,-fixes", **options) as processor:
            self.assertRaisesRegex(ValueError, r"_pixels.*\+glm_server_limits", processor.prepared, *media)


def sound_request(rng, family):
    """Media without a fault, under limits that do not bind."""
    photo = picture(rng.randint(200, 400), rng.randint(340, 400), rng.randrange(9))
    shallow = Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16))
    images = [encode_image(photo), *(png(photo.convert(mode)) for mode in ("RGBA", "L", "P")), png(shallow)]
    length, format = rng.randint(12, 45), rng.choice(["mp4", "matroska", "mpegts", "avi"])
    clip = numbered_clip(length, format, rng.choice([0, 2]) * (format in ("mp4", "matroska")))
    videos = [clip, clip, gif_clip(130, 120, length // 4)]
    videos += [[picture(140, 112, seed) for seed in range(4)]] * (family != "qwen3_vl")
    loose = {
        "max_pixels": rng.choice([700000, 10**8]),
        "total_pixels": 10**10,
        "max_frames": rng.choice([64, 9999]),
    }
    loose |= {"size": {"longest_edge": 10**9}}
    media = rng.choices(images, k=rng.randint(0, 2)), rng.choices(videos, k=rng.randint(0, 1))
    limits = dict(rng.sample(sorted(loose.items()), rng.randint(0, 3)))
    field = rng.choice(["mm_processor_kwargs", "images_config", "video_config"])
    return (media if any(media) else ([images[0]], [])), {field: limits}


@needs_sglang
@pytest.mark.slow
class TestNoFixHurts(FixTestCase):
    @parameterized.expand((*TOWERS, "glm46v"))
    def test_a_request_without_a_fault_gets_stocks_result(self, family):
        """Every video has the faults of three fixes, which must still serve it."""
        rng = random.Random(0)
        requests = [sound_request(rng, family) for _ in range(25)]
        results = {}
        for setting in ("off", "exact,+fixes,-video_time,-qwen3_video_size,-qwen2_video_frames", "on"):
            with serving(family, setting) as processor:
                results[setting] = [
                    outcome(processor.prepared, *media, **fields) for media, fields in requests
                ]
                self.assertLessEqual(
                    parts.used() & FIXES,
                    {"request_options", "video_time", "qwen3_video_size", "qwen2_video_frames"},
                )
                self.assertEqual("request_options" in parts.used(), setting != "off")
        for number, (stock, fixed, with_all) in enumerate(zip(*results.values())):
            with self.subTest(number):
                self.assertEqual([type(stock), type(with_all)], [dict, dict], (stock, with_all))
                assert_identical(fixed, stock)

    @parameterized.expand(TOWERS[1:])
    def test_no_limit_loses_a_request(self, family):
        rng = random.Random(1)
        clips = [mp4_clip(1400, 30, 4, 2), mp4_clip(30, 30, 3, 30), numbered_clip(19), numbered_clip(2)]
        images = [png(picture(*size)) for size in ((1400, 9), (3, 3), (500, 400), (6000, 40))]
        choices = {
            "max_pixels": (1, 900, 30000, 10**8),
            "min_pixels": (0, 200000),
            "total_pixels": (1, 10**5),
            "fps": (0.01, 1),
            "nframes": (2, 7, 500),
        }
        choices |= {"max_frames": (2, 5), "size": ({"longest_edge": 5000},)}
        with serving(family, "on") as processor:
            for _ in range(30):
                limits = {key: rng.choice(choices[key]) for key in rng.sample(sorted(choices), 2)}
                with self.subTest(limits):
                    result = processor.prepared(
                        [rng.choice(images)], [rng.choice(clips)], mm_processor_kwargs=limits
                    )
                    self.assertEqual(len(grids(result)), 2)
