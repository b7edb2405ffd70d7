"""Each fix against the model makers' own code, and against stock where a request lacks its fault."""

import asyncio
import os
import re
from array import array
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from parameterized import parameterized
from PIL import ExifTags, Image, ImageDraw
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as qwen3_resize

from sglang_vl_fastpath.processor.image import alpha
from sglang_vl_fastpath.processor.video import packets
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from sglang_vl_fastpath.testing.parts import grids
from sglang_vl_fastpath.testing.samples import data_url, encode_image, join_clips, mp4_clip, picture
from support import needs_sglang
from support.faults import numbered_clip, process, serving
from support.fixes import FIXES, FixTestCase, features, is_old_line, makers, png

QWENS = TOWERS[:3]
IMAGE = encode_image(picture(640, 480), "PNG")


def writing(*inks, card=None):
    """A line in each ink, on a clear page or on a `card` with round corners."""
    image = Image.new("RGBA", (200, 90))
    draw = ImageDraw.Draw(image)
    if card:
        draw.rounded_rectangle((0, 0, 199, 89), 20, fill=card)
    for line, ink in enumerate(inks):
        draw.text((10, 10 + 40 * line), "Total: 42", fill=ink, font_size=30)
    return image


def black_text():
    return writing("black")


@needs_sglang
class TestImages(FixTestCase):
    @parameterized.expand([*product(QWENS, ["RGBA"]), ("qwen2_vl", "LA"), ("qwen3_vl", "P")])
    def test_clear_background(self, family, mode):
        image = black_text().convert(mode)
        on_white = makers().to_rgb(image.convert("RGBA"))
        expected = self.stock(family, [png(on_white)])
        assert_identical(features(self.fixed("clear_background", family, [png(image)])), features(expected))
        self.assertEqual(len(self.stock(family, [png(image)])["items"][0]["feature"].unique(dim=0)), 1)

    @parameterized.expand(
        product(
            TOWERS[1:],
            [(("white",), 0), (("#f8f8f0", "red"), 0), (("white", "black"), 128), (("#ffffff60",), 0)],
        )
    )
    @pytest.mark.slow
    def test_a_background_never_hides_a_line(self, family, case):
        inks, grey = case
        page = Image.new("RGB", (200, 90), (grey,) * 3)
        page.paste(image := writing(*inks), mask=image)
        found = self.fixed("clear_background", family, [png(image)])
        assert_identical(features(found), features(self.stock(family, [png(page)])))

    def test_white_stays_the_background_of_a_white_card_and_of_specks(self):
        specks = black_text()
        ImageDraw.Draw(specks).point([(x, 80) for x in range(0, 200, 4)], fill="white")
        for image in (writing("black", card="white"), specks):
            expected = self.stock("qwen2_vl", [png(makers().to_rgb(image))])
            assert_identical(self.fixed("clear_background", "qwen2_vl", [png(image)]), expected)

    def test_glm_keeps_its_own_background_where_that_hides_nothing(self):
        images = [png(black_text()), png(writing("black", card="white"))]
        (tag := Image.Exif())[ExifTags.Base.Orientation] = 6
        images.append(encode_image(black_text(), "PNG", exif=tag))
        with serving("glm4v", "exact,+clear_background") as processor:
            ours = processor.prepared(images)
            self.assertNotIn("clear_background", parts.used())
        assert_identical(ours, self.stock("glm4v", images))

    @parameterized.expand([*product(TOWERS, ["PNG"]), ("qwen3_vl", "TIFF")])
    def test_deep_grey(self, family, format):
        ramp = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
        expected = self.stock(family, [png(Image.fromarray((ramp >> 8).astype(np.uint8)))])
        deep = encode_image(Image.fromarray(ramp), format)
        assert_identical(features(self.fixed("deep_grey", family, [deep])), features(expected))

    @parameterized.expand([(10,), (12,)])
    def test_fewer_bits_in_a_16_bit_file(self, bits):
        ramp = (np.arange(1 << 16) >> 16 - bits).astype(np.uint16).reshape(256, 256)
        expected = self.stock("qwen2_vl", [png(Image.fromarray((ramp >> bits - 8).astype(np.uint8)))])
        assert_identical(self.fixed("deep_grey", "qwen2_vl", [png(Image.fromarray(ramp))]), expected)

    @parameterized.expand(TOWERS)
    def test_a_requests_own_max_pixels(self, family):
        side = FAMILIES[family].patch_size
        small = makers().fetch_image({"image": picture(640, 480), "max_pixels": 100000}, side)
        result = self.fixed("request_options", family, [IMAGE], images_config={"max_pixels": 100000})
        assert_identical(
            result["items"][0]["feature"], self.stock(family, [png(small)])["items"][0]["feature"]
        )
        self.assertEqual(grids(result), [[1, 16, 22]] if side == 16 else [[1, 18, 26]])

    @parameterized.expand(TOWERS[1:])
    @pytest.mark.slow
    def test_a_request_cannot_raise_the_servers_limits(self, family):
        size = {"size": {"shortest_edge": 3136, "longest_edge": 70000}}
        options = {"mm_process_config": {"image": size, "video": {"fps": 1, "max_frames": 4}}}
        request = [IMAGE], [mp4_clip(224, 112, 40, fps=5)]
        more = {"max_pixels": 10**9, "fps": 30, "max_frames": 500}
        result = self.fixed(
            "request_options", family, *request, options=options, images_config=more, video_config=more
        )
        self.assertEqual(grids(result), grids(self.stock(family, *request, options=options)))

    def test_options_keep_what_qwen3s_short_way_accepts(self):
        limit = {"images_config": {"max_pixels": 100000}}
        pixels = torch.from_numpy(np.array(picture(640, 480))).permute(2, 0, 1)
        with serving("qwen3_vl", "exact,+fixes") as processor:
            expected = features(processor.prepared([IMAGE], **limit))
            tagged = processor.prepared([IMAGE], text="Look: <image> What is this?", **limit)
            assert_identical(
                [features(tagged), features(processor.prepared([pixels], **limit))], [expected] * 2
            )

    @parameterized.expand([("x",), (float("nan"),), (True,), ([1, 2],)])
    def test_an_option_that_is_no_number(self, value):
        with serving("qwen3_vl", "on") as processor, self.assertRaisesRegex(ValueError, "max_pixels"):
            processor.prepared([IMAGE], images_config={"max_pixels": value})


@needs_sglang
class TestVideos(FixTestCase):
    @parameterized.expand([(80, 10), (45, 30)])
    def test_video_time(self, frames, fps):
        clip = mp4_clip(96, 64, frames, fps)
        sampled, _, rate = self.makers_video("qwen2_5_vl", clip)

        def time_ids(result):
            [(first, last)] = result["items"][0]["offsets"]
            times = result["positions"][0][0, first : last + 1]
            return (times - times[0]).unique().tolist()

        expected = [int(step * 2 / rate * 2) for step in range(len(sampled) // 2)]
        self.assertEqual(time_ids(self.fixed("video_time", "qwen2_5_vl", [], [clip])), expected)
        if frames == 80:
            self.assertEqual(expected, list(range(0, 16, 2)))
            self.assertEqual(time_ids(self.stock("qwen2_5_vl", [], [clip])), [0, 1])

    @parameterized.expand(product(TOWERS[1:], ({"fps": 1}, {"max_frames": 4})))
    def test_a_requests_own_sampling(self, family, option):
        clip = mp4_clip(96, 64, 40, fps=10)
        [[steps, _, _]] = grids(self.fixed("request_options", family, [], [clip], video_config=option))
        self.assertEqual((steps, len(self.makers_video("qwen3_vl", clip, **option)[0])), (2, 4))

    def test_a_limit_that_does_not_bind_changes_nothing_for_glm(self):
        url = data_url(mp4_clip(176, 176, 8, fps=2), "video/mp4")
        videos = [url, {"url": url, "max_tokens_per_frame": 16}]
        loose = self.fixed("request_options", "glm4v", [], videos, video_config={"max_pixels": 10**7})
        assert_identical(loose, self.stock("glm4v", [], videos))
        tight = self.fixed("request_options", "glm4v", [], [url], video_config={"max_pixels": 20000})
        self.assertEqual(grids(tight), [[4, 8, 8]])

    def test_a_time_lapse_stays_within_the_models_positions(self):
        from sglang.srt.managers.io_struct import GenerateReqInput

        def lapse(frames):
            first, *rest = (picture(56, 56, seed) for seed in range(frames))
            return [encode_image(first, "GIF", save_all=True, append_images=rest, duration=600_000)]

        config = {"video": {"max_frames": 8}}
        with serving("qwen2_5_vl", "exact,+video_time", mm_process_config=config) as processor:
            self.assertRaisesRegex(ValueError, "positions", processor.prepared, [], lapse(240))
            request = GenerateReqInput(video_data=lapse(40), sampling_params={"max_new_tokens": None})
            output = asyncio.run(
                processor.sglang.process_mm_data_async(
                    image_data=None, input_text=processor.family.prompt(0, 1), request_obj=request
                )
            )
        last = len(output.input_ids) + output.mrope_position_delta + request.sampling_params["max_new_tokens"]
        self.assertEqual(last, 65536)

    def test_the_operators_limit_on_a_clips_pixels_holds(self):
        module = "processors.qwen_vl" if is_old_line() else "qwen_vl_media_processing"
        limit = f"sglang.srt.multimodal.{module}.VIDEO_TOTAL_PIXELS"  # which SGLang reads on import
        with mock.patch.dict(os.environ, VIDEO_MAX_PIXELS="500000"), mock.patch(limit, 500000):
            [[t, h, w]] = grids(
                self.fixed("qwen3_video_size", "qwen3_vl", [], [mp4_clip(640, 480, 8, fps=2)])
            )
        self.assertLess(t * h * w * 16 * 16, 600000)

    def test_each_video_keeps_its_own_options(self):
        from sglang.srt.managers.io_struct import VideoData

        url = data_url(mp4_clip(96, 64, 40, fps=10), "video/mp4")
        videos = [url, VideoData(url, preprocess_kwargs={"fps": 1})]
        result = self.fixed("request_options", "qwen3_vl", [], videos)
        self.assertEqual([steps for steps, _, _ in grids(result)], [4, 2])
        as_a_list = self.fixed("request_options", "qwen3_vl", [], [url, url], video_config={"fps": [2, 1]})
        assert_identical(as_a_list, result)

    @parameterized.expand(product(QWENS[:2], ((200, 120, 47), (336, 336, 23))))
    def test_qwen2_video_frames(self, family, shape):
        clip = mp4_clip(*shape, fps=10)
        with serving(family, "off") as processor:
            made = processor.sglang._processor.video_processor(
                self.makers_video(family, clip)[0],
                do_resize=False,
                do_sample_frames=False,
                return_tensors="pt",
            )
        ours, stock = self.fixed("qwen2_video_frames", family, [], [clip]), self.stock(family, [], [clip])
        errors = [
            (one["items"][0]["feature"] - made["pixel_values_videos"]).abs().max() for one in (ours, stock)
        ]
        self.assertTrue(errors[0] < 0.01 < 0.1 < errors[1], errors)

    def test_qwen3_video_size(self):
        clip = mp4_clip(1280, 720, 4, fps=2)
        frames, _, _ = self.makers_video("qwen3_vl", clip)
        result = self.fixed("qwen3_video_size", "qwen3_vl", [], [clip])
        self.assertEqual((grids(result), self.grid_of("qwen3_vl", frames)), ([[2, 40, 72]],) * 2)
        self.assertEqual(grids(self.stock("qwen3_vl", [], [clip])), [[2, 36, 64]])
        with serving("qwen3_vl", "off") as processor:
            pixels = processor.sglang._processor.video_processor
            made = pixels(frames, do_resize=False, do_sample_frames=False, return_tensors="pt")
        difference = (result["items"][0]["feature"].float() - made["pixel_values_videos"]).abs()
        self.assertLess(difference.max(), 0.01)

    @parameterized.expand(
        [(None, 12372), ({"size": {"shortest_edge": 4096, "longest_edge": 1 << 25}}, 16812)]
    )
    @pytest.mark.slow
    def test_qwen3_video_size_keeps_the_limit_on_a_clip(self, raised, tokens):
        clip = join_clips(*[mp4_clip(1280, 720, 8, fps=2)] * 15)  # 60 seconds
        options = {"mm_process_config": {"video": raised}} if raised else {}
        with serving("qwen3_vl", "on", **options) as processor:
            result = processor.prepared([], [clip])
            self.assertIn("qwen3_video_size", parts.used())
            pixels = processor.sglang._processor.video_processor
        limit = (raised or {"size": pixels.size})["size"]["longest_edge"]
        height, width = qwen3_resize(120, 720, 1280, 2, 32, 4096, limit)
        self.assertEqual(grids(result), [[60, height // 16, width // 16]])
        self.assertEqual(len(result["input_ids"]), tokens)

    @parameterized.expand(product(QWENS[1:], (False, True)))
    def test_thin_videos(self, family, is_upright):
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        size = (1400, 30)[:: -1 if is_upright else 1]
        request, options = (
            ([], [mp4_clip(*size, 4, fps=2)]),
            {"mm_process_config": {"video": {"max_pixels": 25088}}},
        )
        self.assertIs(self.stock(family, *request, options=options), RuntimeError)
        [[_, height, width]] = grids(self.fixed("thin_videos", family, *request, options=options))
        if family == "qwen2_5_vl":
            self.assertEqual((14 * height, 14 * width), smart_resize(*size[::-1], 28, 3136, 25088))
            self.assertEqual(sorted((14 * height, 14 * width)), [28, 1064])

    @parameterized.expand(["images", "array", "tensor", "urls"])
    def test_frame_lists(self, form):
        images = [picture(96, 64, seed) for seed in range(8)]
        stacked = np.stack(images)
        video = {"images": images, "array": stacked, "tensor": torch.from_numpy(stacked)}.get(form)
        video = [data_url(png(image)) for image in images] if video is None else video
        result = self.fixed("frame_lists", "qwen3_vl", [], [video])
        self.assertEqual(grids(result), [[4, 20, 28]])
        times = re.findall(r"<([\d.]+) seconds>", self.text_of("qwen3_vl", result))
        self.assertEqual(times, ["0.2", "1.2", "2.2", "3.2"])
        self.assertEqual(self.makers_video("qwen3_vl", images)[1]["fps"], 2)

    @parameterized.expand(TOWERS[1:])
    def test_long_videos(self, family):
        """The limit is lowered to five frames, so that a short clip stands for 108 seconds of 1080p."""
        config = {"max_tokens_per_frame": 16} if family == "glm4v" else {"max_pixels": 12544}
        request, options = ([], [mp4_clip(640, 480, 16, fps=2)]), {"mm_process_config": {"video": config}}
        unlimited = self.stock(family, *request, options=options)
        if is_old_line():  # it has no such limit
            with serving(family, "exact,+long_videos", **options) as processor:
                return assert_identical(processor.prepared(*request), unlimited)
        limit = "sglang.srt.multimodal.media_budget.MAX_DECODED_BYTES"
        with mock.patch(limit, 640 * 480 * 3 * 5), mock.patch("os.cpu_count", return_value=2):
            self.assertTrue(issubclass(self.stock(family, *request, options=options), ValueError))
            assert_identical(self.fixed("long_videos", family, *request, options=options), unlimited)
            with self.assertRaises(ValueError):  # at their full size, the frames are too large to hold
                self.fixed("long_videos", family, *request)
            with mock.patch("sglang_vl_fastpath.processor.video.decode.MOST_FRAMES", 8):
                self.assertRaises(ValueError, self.fixed, "long_videos", family, *request, options=options)

    @pytest.mark.rare
    def test_108_seconds_of_1080p(self):
        """Under the real limit, on the family that prepares this clip fastest."""
        request = [], [join_clips(*[mp4_clip(1920, 1080, 8, fps=2)] * 27)]
        with serving("glm4v", "exact,+long_videos") as processor:
            served = processor.prepared(*request)
            self.assertIn("glm_video_stream", parts.used())
        if not is_old_line():
            self.assertTrue(issubclass(self.stock("glm4v", *request), ValueError))
            self.enterContext(mock.patch("sglang.srt.multimodal.media_budget.MAX_DECODED_BYTES", 2**32))
        assert_identical(served, self.stock("glm4v", *request))


@needs_sglang
class TestPrompts(FixTestCase):
    @parameterized.expand(product(QWENS[1:], ("image", "video")))
    def test_the_image_tag_as_text(self, family, kind):
        media = ([IMAGE], []) if kind == "image" else ([], [mp4_clip(96, 64, 4, fps=2)])
        prompt = FAMILIES[family].prompt(*map(len, media))
        result = self.fixed("image_tag", family, *media, f"{prompt} <image> is a tag")
        expected = self.stock(family, *media, f"{prompt} <imagX> is a tag")
        self.assertEqual(self.text_of(family, result), self.text_of(family, expected).replace("X>", "e>"))
        assert_identical(features(result), features(expected))

    @parameterized.expand(QWENS[1:])
    def test_the_image_tag_stays_a_placeholder_where_the_counts_need_it(self, family):
        with serving(family, "exact,+fixes") as processor:
            result = processor.prepared([IMAGE], text="Look: <image> What is this?")
        assert_identical(result, self.stock(family, [IMAGE]))

    @parameterized.expand(product(TOWERS, ((2, 0), (0, 1), (1, 1))))
    def test_expanded_ids(self, family, counts):
        media = [IMAGE, png(picture(260, 300))][: counts[0]], [mp4_clip(96, 64, 8, fps=2)] * counts[1]
        expected = self.stock(family, *media)
        ids = expected["input_ids"]
        assert_identical(self.fixed("expanded_ids", family, *media, ids), expected)
        place = expected["items"][0]["offsets"][0][0]
        with self.assertRaisesRegex(ValueError, "media tokens"):
            self.fixed("expanded_ids", family, *media, ids[:place] + ids[place + 1 :])

    @parameterized.expand(product(TOWERS[1:], ((0, 0, 1, 0), (1, 0, 2, 0), (0, 0, 0, 1), (1, 0, 1, 1))))
    def test_dropped_media(self, family, counts):
        prompt = FAMILIES[family].prompt(*counts[:2])
        media = [IMAGE] * counts[2], [mp4_clip(96, 64, 4, fps=2)] * counts[3]
        with serving(family, "exact,+dropped_media") as processor:
            self.assertRaisesRegex(ValueError, "placeholder", processor.prepared, *media, prompt)

    def test_dropped_audio(self):
        with serving("qwen2_vl", "exact,+dropped_media") as processor:
            self.assertRaisesRegex(ValueError, "has audio", processor.prepared, [IMAGE], audio_data=[b"RIFF"])

    def test_dropped_preprocessed_media(self):
        item = {"pixel_values": torch.zeros(4, 1176), "image_grid_thw": torch.tensor([[1, 2, 2]])}
        with (
            serving("qwen2_vl", "exact,+dropped_media") as processor,
            self.assertRaisesRegex(ValueError, "for 0"),
        ):
            processor.prepared([{"format": "processor_output", **item}], text="hello")

    @parameterized.expand(product(TOWERS, ((2, 0), (1, 1), (0, 2))))
    def test_fallback_positions(self, family, counts):
        media = [IMAGE, png(picture(260, 300))][: counts[0]], [mp4_clip(96, 64, 32, fps=2)] * counts[1]
        with serving(family, "exact,+fallback_positions") as processor:
            output = process(processor, processor.family.prompt(*counts), *media)
            padded = array("q", output.input_ids)  # as the scheduler has them
            for first, last in (span for item in output.mm_items for span in item.offsets):
                padded[first : last + 1] = array("q", [1_000_001] * (last + 1 - first))
            for ids in (output.input_ids, padded):
                found = processor.sglang.compute_mrope_positions(ids, output.mm_items)
                assert_identical(found[0], output.mrope_positions)
                self.assertEqual(int(found[1]), int(output.mrope_position_delta))


@needs_sglang
class TestAllFixes(FixTestCase):
    @parameterized.expand(FAMILIES)
    def test_a_request_without_a_fault_gets_stocks_result(self, family):
        images = [IMAGE, encode_image(picture(300, 200)), png(picture(90, 70).convert("RGBA"))]
        images += [png(picture(90, 70).convert(mode)) for mode in ("L", "P", "1")]
        # Every video of Qwen2.5-VL and Qwen3-VL has a fault.
        videos = [mp4_clip(336, 336, 4, fps=2)] * (family in ("qwen2_vl", "glm4v"))
        with serving(family, "exact,+fixes") as processor:
            result = processor.prepared(images, videos)
            self.assertEqual(parts.used() & FIXES, set())
            self.assertIn(f"{processor.family.processor.prefix}_checks", parts.used())
        assert_identical(result, self.stock(family, images, videos))

    def test_no_fault_is_looked_for_while_its_fix_is_off(self):
        request = [png(black_text())], [numbered_clip(20, "mpegts")]
        with (
            serving("qwen3_vl", "exact") as processor,
            mock.patch.object(alpha, "on_a_background", side_effect=AssertionError),
            mock.patch.object(packets, "open_demuxer", side_effect=AssertionError),
        ):
            ours = processor.prepared(*request)
            self.assertIn("qwen_video_stream", parts.used())
        assert_identical(ours, self.stock("qwen3_vl", *request))

    @parameterized.expand([("qwen3_vl", 0), ("qwen2_5_vl", 0), ("qwen2_5_vl", 64)])
    def test_a_fixed_result_shares_no_entry_with_stocks(self, family, sglangs_cache):
        """One processor, and so one media cache, serves with the fix and without it."""
        import sglang_vl_fastpath

        with serving(family, "exact", mm_preprocess_cache_size_mb=sglangs_cache) as processor:
            [before] = processor.prepared([png(black_text())])["items"]
            sglang_vl_fastpath.apply("exact,+fixes")
            [after] = processor.prepared([png(black_text())])["items"]
        self.assertFalse(torch.equal(before["feature"], after["feature"]))
        self.assertNotEqual(before["pad_value"], after["pad_value"])

    def test_a_video_with_corrected_times_has_an_identity_of_its_own(self):
        clip = mp4_clip(96, 64, 16, fps=2)
        [stock] = self.stock("qwen2_5_vl", [], [clip])["items"]
        [fixed] = self.fixed("video_time", "qwen2_5_vl", [], [clip])["items"]
        assert_identical(fixed["feature"], stock["feature"])
        self.assertNotEqual(fixed["pad_value"], stock["pad_value"])
