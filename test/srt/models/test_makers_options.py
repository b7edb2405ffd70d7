"""A request's options mean what they mean in the makers' code: qwen-vl-utils for Qwen,
transformers for GLM.
"""

import random
from itertools import product
from unittest import mock

import numpy as np
import torch
from parameterized import parameterized
from torchcodec.decoders import VideoDecoder
from transformers.video_utils import VideoMetadata

from sglang_vl_fastpath.processor.video import packets
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS, family_named
from sglang_vl_fastpath.testing.parts import grids
from sglang_vl_fastpath.testing.samples import data_url, mp4_clip, picture
from support import needs_sglang
from support.faults import numbered_clip, serving
from support.fixes import FixTestCase, makers, png

QWENS = TOWERS[:3]
GLM = "glm4v"
SMALL = {"min_pixels": 3136}  # which keeps the frames, and so the tests, small


def draw_sides(rng):
    return {"resized_height": rng.randint(20, 300), "resized_width": rng.randint(20, 300)}


def draw_bounds(rng):
    least = rng.randint(3136, 40000)
    return {"min_pixels": least, "max_pixels": least + rng.choice([0, 5000, 60000])}


def draw_range(rng):
    start = round(rng.uniform(0, 3), 2)
    bounds = {"video_start": start, "video_end": round(start + rng.uniform(1, 5), 2)}
    return dict(rng.sample(sorted(bounds.items()), rng.randint(0, 2)))


def draw_sampling(rng):
    fps = rng.choice([0.3, 1, 2.5, 5, 40])
    frames = rng.randint(2, 9)
    choices = [
        {"nframes": frames, "min_frames": 12},
        {"fps": fps},
        {"nframes": frames},
        {"fps": fps, "max_frames": 6},
        {"fps": fps, "min_frames": frames},
    ]
    return rng.choice([{}, *choices])


class MakersTestCase(FixTestCase):
    def by_transformers(self, processor, images=(), videos=(), **kwargs):
        text = processor.family.prompt(len(images), len(videos))
        media = {"images": list(images) or None, "videos": list(videos) or None}
        return processor.sglang._processor(text=[text], **media, return_tensors="pt", **kwargs)

    def by_the_makers(self, processor, frames, metadata):
        """Returns transformers' result for frames that are sampled and sized."""
        kwargs = {"video_metadata": [dict(metadata)], "do_resize": False, "do_sample_frames": False}
        return self.by_transformers(processor, videos=[frames], **kwargs)

    def assert_as(self, result, expected, tolerance=0.02):
        """Compares the ids, which have the times, and the grids and the pixels. A byte's step is 0.015."""
        is_video = "video_grid_thw" in expected
        self.assertEqual(grids(result), expected["video_grid_thw" if is_video else "image_grid_thw"].tolist())
        self.assertEqual(list(result["input_ids"]), expected["input_ids"][0].tolist())
        [item] = result["items"]
        pixels = expected["pixel_values_videos" if is_video else "pixel_values"]
        self.assertLess(float((item["feature"].float() - pixels).abs().max()), tolerance)
        if "second_per_grid_ts" in expected:
            np.testing.assert_allclose(
                item["model_specific_data"]["second_per_grid_ts"], expected["second_per_grid_ts"], 1e-5
            )
        self.assertIn("request_options", parts.used())


@needs_sglang
class TestDrawnOptions(MakersTestCase):
    @parameterized.expand(TOWERS)
    def test_images(self, family):
        rng = random.Random(0)
        with serving(family, "on") as processor:
            for _ in range(12):
                image = picture(rng.randint(40, 500), rng.randint(40, 400))
                options = rng.choice([draw_sides(rng), draw_bounds(rng), draw_sides(rng) | draw_bounds(rng)])
                with self.subTest((image.size, options)):
                    sized = makers().fetch_image({"image": image, **options}, family_named(family).patch_size)
                    expected = self.by_transformers(processor, [sized], do_resize=False)
                    self.assert_as(processor.prepared([png(image)], images_config=options), expected, 0.05)
                    self.assert_as(
                        processor.prepared([png(sized)], images_config={"do_resize": False}), expected
                    )

    @parameterized.expand(QWENS)
    def test_qwens_videos(self, family):
        rng = random.Random(1)
        clips = [mp4_clip(160, 96, 60, 10), mp4_clip(96, 200, 150, 24)]
        with serving(family, "on") as processor:
            for _ in range(10):
                sizing = rng.choice([draw_sides(rng), draw_bounds(rng), SMALL | {"total_pixels": 60000}])
                clip, options = rng.choice(clips), sizing | draw_range(rng) | draw_sampling(rng)
                with self.subTest(options):
                    frames, metadata, _ = self.makers_video(family, clip, **options)
                    expected = self.by_the_makers(processor, frames, metadata)
                    self.assert_as(processor.prepared([], [clip], video_config=options), expected)
                    self.assert_as(processor.prepared([], [(frames, metadata)]), expected)

    def test_glms_videos(self):
        """transformers has no option for a range or a size, so it is given that range's frames
        at that size.
        """
        rng = random.Random(2)
        clip, rate = mp4_clip(160, 96, 80, 10), 10
        with serving(GLM, "on") as processor:
            sampler = processor.sglang._processor.video_processor.sample_frames
            for _ in range(10):
                options = {"fps": rng.choice([1, 2, 3, 5, 10])} | draw_sides(rng) | draw_range(rng)
                with self.subTest(options):
                    first, _, count = makers().calculate_video_frame_range(options, 80, rate)
                    indices = first + np.array(
                        sampler(VideoMetadata(count, rate, duration=count / rate), options["fps"])
                    )
                    size = makers().smart_resize(options["resized_height"], options["resized_width"], 28)
                    frames = VideoDecoder(clip).get_frames_at(indices.tolist()).data
                    frames = makers().transforms.functional.resize(
                        frames, size, makers().InterpolationMode.BICUBIC
                    )
                    metadata = {"total_num_frames": 80, "fps": rate, "frames_indices": indices.tolist()}
                    expected = self.by_the_makers(processor, frames, metadata)
                    self.assert_as(processor.prepared([], [clip], video_config=options), expected)


@needs_sglang
class TestNamedOptions(MakersTestCase):
    @parameterized.expand([("qwen2_5_vl", [1, 54, 74]), (GLM, [1, 54, 74]), ("qwen3_vl", [1, 48, 64])])
    def test_a_screenshot_gets_the_size_that_an_agent_clicks_in(self, family, grid):
        sides = {"resized_width": 1024, "resized_height": 768}
        result = self.fixed("request_options", family, [png(picture(960, 540))], images_config=sides)
        self.assertEqual(grids(result), [grid])

    @parameterized.expand(product(TOWERS[1:], ("on", "on,-qwen_pixels,-glm_pixels")))
    def test_a_small_image_beside_others(self, family, setting):
        images = [png(picture(40, 40, seed)) for seed in range(3)]
        factor = 2 * family_named(family).patch_size
        images[1] = png(picture(factor, factor))
        with serving(family, setting) as processor:
            [usual] = grids(processor.prepared(images[:1]))
            result = processor.prepared(images, images_config={"do_resize": [None, False, None]})
        self.assertEqual(grids(result), [usual, [1, 2, 2], usual])

    @parameterized.expand(product(TOWERS[1:], ("image", "video")))
    def test_the_operators_ceiling_wins(self, family, kind):
        media = ([png(picture(64, 64))], []) if kind == "image" else ([], [mp4_clip(64, 64, 4, 2)])
        with serving(family, "on", mm_process_config={kind: {"max_pixels": 150000}}) as processor:
            sides = {"resized_width": 2000, "resized_height": 1000}
            [[_, height, width]] = grids(processor.prepared(*media, mm_processor_kwargs=sides))
        self.assertTrue(110000 < height * width * family_named(family).patch_size ** 2 <= 150000)
        self.assertAlmostEqual(width / height, 2, delta=0.2)

    @parameterized.expand((*TOWERS[1:], "glm46v"))
    def test_a_high_rate_within_the_operators(self, family):
        clip = data_url(mp4_clip(64, 64, 120, 30), "video/mp4")
        for settings, frames in (({}, 40), ({"fps": 4}, 16), ({"max_frames": 6}, 6)):
            with serving(family, "on", mm_process_config={"video": settings}) as processor:
                [[steps, _, _]] = grids(processor.prepared([], [{"url": clip, "fps": 10, **SMALL}]))
                self.assertEqual(2 * steps, frames, settings)

    @parameterized.expand(TOWERS[1:])
    def test_a_size_that_the_context_cannot_hold_is_refused(self, family):
        sides = {"resized_width": 1000, "resized_height": 1000}
        with (
            serving(family, "on", context_length=2000) as processor,
            self.assertRaisesRegex(ValueError, "enlarged to .* resized_height"),
        ):
            processor.prepared([], [mp4_clip(64, 64, 8, 2)], video_config=sides)

    def test_many_frames_that_the_context_cannot_hold_are_refused(self):
        with (
            serving("qwen2_5_vl", "on", context_length=2000) as processor,
            self.assertRaisesRegex(ValueError, "nframes"),
        ):
            processor.prepared([], [mp4_clip(640, 480, 16, 8)], video_config={"nframes": 16})

    def test_an_option_that_sglangs_processor_would_ignore_is_refused(self):
        with serving("qwen2_5_vl", "on,-frame_lists") as processor:
            frames = [picture(56, 56)] * 2
            processor.prepared([], [frames])
            with self.assertRaisesRegex(ValueError, "video_start cannot be followed"):
                processor.prepared([], [frames], video_config={"video_start": 0.2})


@needs_sglang
class TestRanges(MakersTestCase):
    @parameterized.expand(product(TOWERS[1:], ((11, None), (5, 2), (None, 0), (3, 3))))
    def test_an_empty_range_gives_the_clips_length(self, family, bounds):
        with serving(family, "on") as processor, self.assertRaisesRegex(ValueError, "is 10.0 seconds long"):
            options = dict(zip(("video_start", "video_end"), bounds))
            processor.prepared([], [numbered_clip(100)], video_config=options)

    @parameterized.expand(product(("mp4", "matroska", "mpegts", "avi"), (0, 2)))
    def test_every_container_gives_the_ranges_frames(self, container, b_frames):
        options = {"video_start": 7, "video_end": 9.4, "nframes": 4}
        with serving("qwen3_vl", "on") as processor:
            result = processor.prepared([], [numbered_clip(100, container, b_frames)], video_config=options)
        self.assertEqual(self.numbers_of("qwen3_vl", result), [70, 78, 86, 94])
        self.assertEqual(self.stamps_of("qwen3_vl", result), [7.4, 9.0])

    def test_a_transport_stream_is_decoded_from_shortly_before_the_range(self):
        clip = numbered_clip(100, "mpegts", 2, ticks=range(0, 1000, 10))  # one frame a second
        options = {"video_start": 90, "video_end": 93}
        with (
            serving("qwen3_vl", "on") as processor,
            mock.patch.object(packets, "_decode_packet", wraps=packets._decode_packet) as decode,
        ):
            result = processor.prepared([], [clip], video_config=options)
        self.assertEqual(self.numbers_of("qwen3_vl", result), [90, 91, 92, 93])
        self.assertLess(decode.call_count, 50)


@needs_sglang
class TestFrames(MakersTestCase):
    @parameterized.expand(product(QWENS, (torch.float32, torch.uint8)))
    def test_qwen_vl_utils_frames_with_their_rate(self, family, dtype):
        clip = mp4_clip(160, 96, 120, 10)
        frames, metadata, rate = self.makers_video(family, clip, fps=0.5, **SMALL)
        if family == "qwen3_vl":  # without metadata, the frames' times follow from their rate
            metadata = {
                "fps": rate,
                "frames_indices": list(range(len(frames))),
                "total_num_frames": len(frames),
            }
        with serving(family, "on") as processor:
            options = {"fps": [rate], "do_sample_frames": False}
            result = processor.prepared([], [frames.to(dtype)], mm_processor_kwargs=options)
            self.assert_as(result, self.by_the_makers(processor, frames, metadata))

    def test_floats_from_0_to_1_are_refused(self):
        with serving("qwen3_vl", "on") as processor, self.assertRaisesRegex(ValueError, "from 0 to 255"):
            processor.prepared([], [torch.rand(4, 3, 64, 64)])

    @parameterized.expand([("qwen3_vl", [300.5, 302.5, 304.0]), (GLM, [300, 302, 304])])
    def test_frames_from_minute_five_have_their_true_times(self, family, stamps):
        frames = [data_url(png(picture(64, 64, seed)), "image/png") for seed in range(5)]
        metadata = {"fps": 30, "frames_indices": list(range(9000, 9150, 30)), "total_num_frames": 108000}
        with serving(family, "on") as processor:
            result = processor.prepared([], [frames], video_config={"video_metadata": metadata})
            self.assertEqual(self.stamps_of(family, result), stamps)
            assert_identical(processor.prepared([], [[frames, metadata]]), result)
            with self.assertRaisesRegex(ValueError, "5 frames_indices for 4 frames"):
                processor.prepared([], [frames[:4]], video_config={"video_metadata": [metadata]})

    def test_qwen2_5_counts_the_time_between_such_frames(self):
        frames = [picture(56, 56, seed) for seed in range(4)]
        metadata = VideoMetadata(108000, fps=30, frames_indices=[9000, 9060, 9120, 9180])
        with serving("qwen2_5_vl", "on") as processor:
            [item] = processor.prepared([], [frames], video_config={"video_metadata": metadata})["items"]
        self.assertEqual(list(item["model_specific_data"]["second_per_grid_ts"]), [4])
