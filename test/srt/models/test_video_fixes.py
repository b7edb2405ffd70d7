"""The right frames at the right times, however a video is stored or sent."""

import asyncio
import base64
import io
from importlib import resources
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from parameterized import parameterized
from PIL import Image, JpegImagePlugin

from sglang_vl_fastpath.processor.output import details
from sglang_vl_fastpath.processor.video import packets
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.parts import grids
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support import needs_sglang, outcome
from support.faults import numbered_clip, serving
from support.fixes import FixTestCase, features, is_old_line, png

pytestmark = pytest.mark.also_on("system_ffmpeg")

TIMED = ("qwen3_vl", "glm4v", "glm46v")
REORDERED = [("mpegts", 3, "libx264"), ("avi", 2, "libx264")]
FRAMES = [picture(140, 112, seed) for seed in range(6)]
TWENTY = {"mm_process_config": {"video": {"nframes": 20}}}
# Twenty frames in two seconds, and then one a second
TICKS = (*range(20), *range(20, 120, 10))


def sequence(frames):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(frame).decode() for frame in frames)


@needs_sglang
class TestFrameOrder(FixTestCase):
    @parameterized.expand(product(TOWERS, REORDERED))
    def test_as_in_mp4(self, family, kind):
        expected = self.stock(family, [], [numbered_clip(100, "mp4", *kind[1:])])
        assert_identical(self.fixed("frame_order", family, [], [numbered_clip(100, *kind)]), expected)
        self.assertEqual(self.numbers_of(family, expected)[:5], [0, 5, 10, 15, 20])

    @parameterized.expand([("avi", 2, "mpeg4"), ("mpegts", 2, "mpeg2video"), ("vob", 2, "mpeg2video")])
    def test_other_codecs(self, *kind):
        result = self.fixed("frame_order", "qwen2_vl", [], [numbered_clip(100, *kind)], options=TWENTY)
        self.assertEqual(self.numbers_of("qwen2_vl", result), np.linspace(0, 99, 20, dtype=int).tolist())

    def test_a_recording_that_is_cut_inside_a_packet(self):
        result = self.fixed("frame_order", "qwen2_vl", [], [numbered_clip(100, "mpegts", 3)[100:]])
        self.assertEqual(self.numbers_of("qwen2_vl", result)[:5], [0, 5, 10, 15, 20])

    def test_mpeg_ps_whose_packets_lack_times(self):
        with serving("qwen3_vl", "on") as processor:
            found, expected = (
                processor.prepared([], [numbered_clip(100, kind, 2)]) for kind in ("vob", "mp4")
            )
        assert_identical(found, expected)

    @parameterized.expand([("vob", 0, "mpeg2video"), ("vob", 2, "mpeg2video"), ("vob", 0, "libx264")])
    def test_mpeg_ps_keeps_its_pause(self, *kind):
        clip = numbered_clip(100, *kind, ticks=(*range(50), *range(150, 200)))
        with serving("qwen3_vl", "on") as processor:
            stamps = self.stamps_of("qwen3_vl", processor.prepared([], [clip]))
        self.assertAlmostEqual(stamps[-1], 19.8, delta=0.3)
        self.assertLess(stamps[len(stamps) // 4], 3)

    def test_a_recording_that_starts_between_key_frames(self):
        """Its first fifteen frames cannot be decoded. The others keep their places."""
        file = Path(parts.scratch(), "camera.ts")
        file.write_bytes(numbered_clip(100, "mpegts", 3, skip=5))
        result = self.fixed("frame_order", "qwen2_vl", [], [str(file)], options=TWENTY)
        expected = np.linspace(5, 99, 20, dtype=int).clip(20).tolist()
        self.assertEqual(self.numbers_of("qwen2_vl", result), expected)

    @parameterized.expand([("mpegts", 0), ("mpegts", 5), ("avi", 0)])
    def test_a_clip_without_b_frames_is_left_to_stocks_seeks(self, format, skip):
        clip = numbered_clip(100, format, skip=skip)
        with (
            serving("qwen2_vl", "exact,+frame_order") as processor,
            mock.patch.object(packets, "_decode_packet", wraps=packets._decode_packet) as decoded,
        ):
            ours = outcome(processor.prepared, [], [clip])
            self.assertNotIn("frame_order", parts.used())
        self.assertLess(decoded.call_count, 20)  # up to its first key frame
        assert_identical(features(ours), features(self.stock("qwen2_vl", [], [clip])))

    @parameterized.expand(["qwen3_vl", "glm4v"])
    def test_the_clips_on_which_stocks_seeks_depend_on_ffmpeg(self, family):
        clip = Path(__file__).with_name("clips").joinpath("repeated_frame_85.ts").read_bytes()
        with mock.patch("os.cpu_count", return_value=16), serving(family, "on") as processor:
            self.assertEqual(len(grids(processor.prepared([], [clip]))), 1)
            self.assertIn("frame_order", parts.used())

    @parameterized.expand(product(("qwen2_vl", "glm4v"), REORDERED))
    def test_without_the_fix_a_refusal_names_it(self, family, kind):
        with (
            serving(family, "on,-fixes") as processor,
            mock.patch(
                "torchcodec.decoders.VideoDecoder.get_frames_at", side_effect=RuntimeError("no frame")
            ),
            self.assertRaisesRegex(ValueError, r"^(?!.*damaged).*\+frame_order"),
        ):
            processor.prepared([], [numbered_clip(100, *kind)])


@needs_sglang
class TestTrimmedVideos(FixTestCase):
    """`ffmpeg -ss 1.7 -c copy` made the file from a `numbered_clip` of 60 frames with open groups of 15."""

    CLIP = resources.files("sglang_vl_fastpath.commands.verify").joinpath("trimmed.mkv").read_bytes()

    def test_a_clip_that_is_not_streamed_starts_at_the_cut_too(self):
        with serving("qwen2_vl", "off,+trimmed_videos") as processor:
            self.assertEqual(self.numbers_of("qwen2_vl", processor.prepared([], [self.CLIP]))[0], 15)

    def test_a_clip_that_is_cut_down_to_one_frame(self):
        with (
            serving("qwen2_vl", "on") as processor,
            mock.patch.object(packets.PacketIndex, "known_times", return_value=[4.4]),
        ):
            [[steps, _, _]] = grids(processor.prepared([], [self.CLIP]))
            self.assertLessEqual({"trimmed_videos", "single_frame"}, parts.used())
        self.assertEqual(steps, 1)

    @parameterized.expand(TOWERS)
    def test_it_is_the_clip_from_the_cut_on(self, family):
        clip = self.CLIP
        found = self.fixed("trimmed_videos", family, [], [clip])
        whole = self.stock(family, [], [numbered_clip(45)])
        self.assertEqual(self.numbers_of(family, found), [15 + n for n in self.numbers_of(family, whole)])
        assert_identical(found["input_ids"], whole["input_ids"])
        with serving(family, "on") as processor:
            found, whole = (processor.prepared([], [one]) for one in (clip, numbered_clip(45)))
        assert_identical((found["input_ids"], found["positions"]), (whole["input_ids"], whole["positions"]))


@needs_sglang
class TestFrameTimes(FixTestCase):
    @parameterized.expand(product(TIMED, [("mp4", 0), ("matroska", 2), ("mpegts", 0)]))
    def test_each_frame_has_its_own_time(self, family, kind):
        clip = numbered_clip(len(TICKS), *kind, ticks=TICKS)
        result = self.fixed("frame_times", family, [], [clip])
        times = [TICKS[number] / 10 for number in self.numbers_of(family, result)]
        pairs = zip(times[::2], times[1::2])
        stamp = {"qwen3_vl": lambda a, b: float(f"{(a + b) / 2:.1f}"), "glm4v": lambda a, b: int(a)}
        expected = [stamp.get(family, lambda a, b: a)(*pair) for pair in pairs]
        self.assertEqual(self.stamps_of(family, result), expected)
        stock = self.stock(family, [], [clip])
        self.assertNotEqual(self.stamps_of(family, stock), expected)
        assert_identical(result["items"][0]["feature"], stock["items"][0]["feature"])

    @parameterized.expand(product(("qwen2_vl", "qwen2_5_vl"), (0, 3)))
    def test_a_range_and_the_details_have_them_on_every_model(self, family, start):
        from sglang.srt.managers.io_struct import GenerateReqInput

        clip = numbered_clip(len(TICKS), ticks=TICKS)
        with serving(family, "on") as processor:
            prompt = processor.family.prompt(videos=1)
            request = GenerateReqInput(
                text=prompt, video_data=[clip], mm_processor_kwargs={"video_start": start}
            )
            setattr(request, details.REPORT, report := details.Report(is_asked_for=True))
            result = processor.contents(asyncio.run(processor.process_request(request)))
        [entry] = report.by_row[0]
        times = [TICKS[number] / 10 for number in self.numbers_of(family, result)]
        self.assertEqual((entry["frame_seconds"], times[0]), (times, start))

    def test_a_model_that_is_told_no_times_keeps_the_makers_input(self):
        results = []
        for setting in ("on", "on,-frame_times"):
            with serving("qwen2_5_vl", setting) as processor:
                result = processor.prepared([], [numbered_clip(len(TICKS), ticks=TICKS)])
                self.assertNotIn("frame_times", parts.used())
            results.append((result["input_ids"], result["positions"], result["items"][0]["feature"]))
        assert_identical(*results)

    def test_a_container_without_times_keeps_stocks(self):
        clip = numbered_clip(40, "asf", 2)
        with serving("qwen3_vl", "exact,+frame_times") as processor:
            assert_identical(outcome(processor.prepared, [], [clip]), self.stock("qwen3_vl", [], [clip]))


@needs_sglang
class TestSingleFrame(FixTestCase):
    @parameterized.expand(product(TOWERS[:3], ("mp4", "gif")))
    def test_the_frame_is_there_twice(self, family, format):
        clip = numbered_clip(1, "mp4") if format == "mp4" else encode_image(picture(160, 120), "GIF")
        result = self.fixed("single_frame", family, [], [clip])
        self.assertEqual(grids(result)[0][0], 1)
        steps = result["items"][0]["feature"].view(len(result["items"][0]["feature"]), 3, 2, -1)
        assert_identical(steps[:, :, 0].clone(), steps[:, :, 1].clone())
        self.assertEqual(self.stamps_of(family, result), [0.0] * (family == "qwen3_vl"))
        with serving(family, "on") as processor:
            self.assertEqual(grids(processor.prepared([], [numbered_clip(1, "avi", 2)]))[0][0], 1)
        with serving(family, "on,-fixes") as processor:
            self.assertRaisesRegex(ValueError, r"one frame.*\+single_frame", processor.prepared, [], [clip])


@needs_sglang
class TestFrameLists(FixTestCase):
    @parameterized.expand((*TOWERS, "glm46v"))
    def test_urls_and_a_jpeg_sequence(self, family):
        jpegs = [encode_image(frame, quality=95) for frame in FRAMES[:5]]
        result = self.fixed("frame_lists", family, [], [[data_url(one) for one in jpegs]])
        assert_identical(self.fixed("frame_lists", family, [], [sequence(jpegs)]), result)
        if family.startswith("qwen"):
            frames = self.makers_video(family, mp4_clip(140, 112, 6, fps=2))[0]  # sized as a file is
            self.assertEqual(grids(result), self.grid_of(family, frames))
        else:
            decoded = [picture_of(one) for one in jpegs]
            assert_identical(result, self.stock(family, [], [[*decoded, decoded[-1]]]))
        with serving(family, "on,-fixes") as processor:
            for video in (sequence(jpegs), [data_url(one) for one in jpegs]):
                self.assertRaisesRegex(ValueError, r"\+frame_lists", processor.prepared, [], [video])

    @parameterized.expand(TOWERS[1:])
    def test_beside_a_file_each_is_as_it_is_alone(self, family):
        clip, stacked = mp4_clip(140, 112, 16, 4), np.stack(FRAMES)
        forms = (
            FRAMES,
            stacked,
            torch.from_numpy(stacked).permute(0, 3, 1, 2),
            list(map(data_url, map(png, FRAMES))),
        )
        with serving(family, "exact,+frame_lists") as processor:

            def values(*videos):
                return torch.cat([item["feature"] for item in processor.prepared([], videos)["items"]])

            for videos in [*((form, clip)[::order] for form in forms for order in (1, -1)), forms[1:3]]:
                assert_identical(values(*videos), torch.cat([values(one) for one in videos]))
            self.assertIn("frame_lists", parts.used())

    @parameterized.expand(TIMED)
    def test_a_list_has_the_rate_and_the_limits_that_it_is_given(self, family):
        with serving(family, "exact,+fixes") as processor:
            slow = processor.prepared([], [FRAMES], video_config={"sample_fps": 0.5})
            fewer = processor.prepared([], [FRAMES], video_config={"max_frames": 4, "max_pixels": 13000})
        self.assertEqual(self.stamps_of(family, slow), [1, 5, 9] if family == "qwen3_vl" else [0, 4, 8])
        [[steps, height, width]] = grids(fewer)
        self.assertEqual(steps, 2)
        self.assertLessEqual(height * width * processor.family.patch_size**2, 13000)

    @parameterized.expand(TOWERS[1:])
    def test_the_servers_limits_and_an_items_own_hold(self, family):
        from sglang.srt.managers.io_struct import VideoData

        video = sequence([encode_image(frame) for frame in FRAMES * 2])
        with serving(family, "on", mm_process_config={"video": {"max_frames": 8}}) as processor:
            own = VideoData(video, preprocess_kwargs={"max_frames": 4})
            self.assertEqual([grids(processor.prepared([], [one]))[0][0] for one in (video, own)], [4, 2])
            if not is_old_line():  # which has no limit on decoded bytes
                with mock.patch("sglang.srt.multimodal.media_budget.MAX_DECODED_BYTES", 140 * 112 * 3 * 7):
                    self.assertRaises(ValueError, processor.prepared, [], [video])

    @parameterized.expand(TOWERS[1:])
    def test_bad_frames_get_a_400(self, family):
        jpeg = encode_image(FRAMES[0])
        bad = [sequence([jpeg, b"x"]), sequence([jpeg, b""]), sequence([jpeg] * 769), [data_url(jpeg), None]]
        bad += [
            sequence([jpeg, encode_image(picture(64, 64))]),
            [data_url(jpeg), {"format": "processor_output"}],
        ]
        with serving(family, "on") as processor:
            for number, video in enumerate(bad):
                with self.subTest(number):
                    self.assertRaises(ValueError, processor.prepared, [], [video])


def picture_of(jpeg):
    return Image.open(io.BytesIO(jpeg)).convert("RGB")


@needs_sglang
class TestLongFrameLists(FixTestCase):
    @parameterized.expand(TOWERS[1:])
    def test_only_the_sampled_frames_are_decoded(self, family):
        frames = [encode_image(frame) for frame in FRAMES]
        load, decoded = JpegImagePlugin.JpegImageFile.load_read, set()

        def spy(image, size):
            decoded.add(image.fp.getvalue())
            return load(image, size)

        with serving(family, "on") as processor:
            expected = processor.prepared([], [[frames[0], frames[-1]]], cache_salt="apart")
            with mock.patch.object(JpegImagePlugin.JpegImageFile, "load_read", spy):
                found = processor.prepared([], [sequence(frames * 20)], video_config={"nframes": 2})
        self.assertEqual(decoded, {frames[0], frames[-1]})
        assert_identical(found["items"][0]["feature"], expected["items"][0]["feature"])
