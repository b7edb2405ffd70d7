"""Media as people send it, through SGLang's real processors: stock's bits, or stock's error."""

import contextlib
import functools
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from parameterized import parameterized
from PIL import Image

import sglang_vl_fastpath
from sglang_vl_fastpath.processor.image import pillow
from sglang_vl_fastpath.processor.video import decode as video_decode
from sglang_vl_fastpath.processor.video import stream as streaming
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical, assert_same_media
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, mp4_clip, picture
from support import TestCase, outcome
from support.calls import TorchCalls

# Some settings below make patches that the tower cannot take. The checks would refuse those unseen.
UNCHECKED = "on,-fixes,-chat_prefix,-qwen_checks,-glm_checks"


@functools.cache
def images():
    photo = picture(333, 215)
    rotated = Image.Exif()
    rotated[0x0112] = 6
    clear = photo.convert("RGBA")
    clear.putalpha(picture(333, 215, 1).convert("L"))
    return {
        "jpeg": encode_image(photo),
        "progressive": encode_image(photo, progressive=True),
        "grey": encode_image(photo.convert("L")),
        "cmyk": encode_image(photo.convert("CMYK")),
        "rotated": encode_image(photo, exif=rotated),
        "palette": encode_image(photo.convert("P"), "PNG", transparency=3),
        "bilevel": encode_image(photo.convert("1"), "PNG"),
        "rgba": encode_image(clear, "PNG"),
        "16-bit": encode_image(Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 3), "PNG"),
        "webp": encode_image(photo, "WEBP"),
        "gif": gif_clip(90, 70, 3),
        "no resize": encode_image(picture(448, 448)),
        "1080p": encode_image(picture(1920, 1080)),
        "several blocks in Pillow": encode_image(picture(2600, 1700)),
    }


@functools.cache
def odd_images():
    sizes = [(1, 1), (3, 3), (1, 150), (190, 1), (3, 400), (2000, 11), (5000, 2)]
    whole = images()["jpeg"]
    return [encode_image(picture(*size), "PNG") for size in sizes] + [
        whole[: len(whole) // 2],
        whole[:20],
        b"",
    ]


@functools.cache
def clips():
    return {
        "plain": mp4_clip(320, 240, 130),
        "odd length": mp4_clip(212, 158, 7, fps=2),
        "portrait": mp4_clip(180, 320, 75, seed=1),
        "variable rate": mp4_clip(160, 120, 60, variable_rate=True),
        "gif": gif_clip(150, 101, 9),
    }


@functools.cache
def odd_clips():
    whole = clips()["plain"]
    holed = whole[:3000] + bytes(len(whole) // 3) + whole[3000 + len(whole) // 3 :]
    sized = [mp4_clip(64, 48, 1), mp4_clip(2, 2, 8, fps=2), mp4_clip(380, 2, 8, fps=2), gif_clip(40, 3, 9)]
    return [*sized, whole[: len(whole) // 2], holed, b"", b"not a video"]


@pytest.mark.also_on("system_ffmpeg", case="test_videos")
@pytest.mark.also_on("system_ffmpeg", case="mpeg_ts")
class TestMedia(TestCase):
    def compare(self, family, requests, setting="on,-fixes,-chat_prefix", cached_too=False, **options):
        """Stock's outcomes for (images, videos) requests, after checking ours; and each patch's calls."""
        outcomes = {}
        as_floats = [f"{setting},-byte_pixels,-media_cache"] * cached_too
        for side in ("off", *[setting] * cached_too, *as_floats, f"{setting},-media_cache"):
            with parts.setting(side), contextlib.closing(parts.Processor(family, **options)) as processor:
                outcomes[side] = [outcome(processor.prepared, *request) for request in requests]
                used = {p.name: p.calls for p in sglang_vl_fastpath.status() if p.calls}
            calls = {name.partition("_")[2]: count for name, count in used.items() if name != "byte_pixels"}
            # Where stock would answer 500, the checks give a 400.
            expected = [
                ValueError if isinstance(stock, type) and ours is ValueError else stock
                for stock, ours in zip(outcomes["off"], outcomes[side])
            ]
            (assert_same_media if "byte_pixels" in used else assert_identical)(outcomes[side], expected)
        return outcomes["off"], calls

    def assert_all_served(self, outcomes):
        self.assertEqual([result for result in outcomes if not isinstance(result, dict)], [])

    @parameterized.expand(TOWERS)
    def test_images(self, family):
        requests = [([image], []) for image in images().values()] + [(list(images().values())[:12] * 2, [])]
        outcomes, calls = self.compare(family, requests, cached_too=True)
        self.assert_all_served(outcomes)
        self.assertEqual((calls["pixels"], "media" in calls), (len(requests), False))
        self.assertEqual(calls["image_mrope" if family == "qwen3_vl" else "mrope"], len(requests))

    @parameterized.expand(TOWERS)
    def test_videos(self, family):
        requests = [([], [clip]) for clip in clips().values()]
        requests += [
            ([images()["jpeg"]], [clips()["plain"]]),
            ([], [clips()["portrait"], clips()["odd length"]]),
        ]
        with mock.patch.object(streaming, "_ROUND_BYTES", 1 << 20):  # several rounds of several frames
            outcomes, calls = self.compare(family, requests, cached_too=True)
        self.assert_all_served(outcomes)
        self.assertEqual((calls["video_stream"], calls["pixels"]), (len(requests) + 1, len(requests) + 2))
        self.assertEqual((calls["media"], calls["hash"]), (len(requests), len(requests)))

    @parameterized.expand([*product(["glm4v"], ("45", "85"), (1, 2, 16)), ("qwen3_vl", "85", 2)])
    @pytest.mark.slow
    def test_mpeg_ts_where_a_seek_back_gives_another_frame(self, family, name, decoders):
        """GLM asks for these clips' last frame twice. With one frame a round, that pair is always split."""
        clip = Path(__file__).with_name("clips").joinpath(f"repeated_frame_{name}.ts").read_bytes()
        with (
            mock.patch("os.cpu_count", return_value=decoders),
            mock.patch.object(streaming, "_ROUND_BYTES", 1),
        ):
            outcomes, calls = self.compare(family, [([], [clip])], "exact")
        self.assertEqual(calls["video_stream"], 1)
        # Stock's own seeks may fail with a decoder for nearly each frame, and on Qwen with FFmpeg 5.
        if decoders < 16 and family == "glm4v":
            self.assert_all_served(outcomes)

    def test_a_stream_is_resized_by_the_kernel(self):
        resize_op = video_decode.resize_op
        with mock.patch.object(resize_op, "resize_frames", wraps=resize_op.resize_frames) as spy:
            self.compare("qwen3_vl", [([], [mp4_clip(320, 240, 8, fps=2)])])
        heights = [len(frame) for call in spy.call_args_list for frame in call.args[0]]
        self.assertEqual(heights.count(240), 8)

    @parameterized.expand([("glm4v", 0), ("qwen3_vl", 3 * 3)])
    def test_streaming_does_not_wake_openmp_for_every_frame(self, family, most):
        """Torch shares out an operator on more than 32,768 elements, except for its resize of bytes."""
        fill, calls = video_decode.StretchDecoder.decode_next, TorchCalls(larger_than=32768)

        def watched(*args, **kwargs):
            with calls:
                return fill(*args, **kwargs)

        with (
            mock.patch.object(video_decode.StretchDecoder, "decode_next", watched),
            mock.patch.object(video_decode.resize_op, "covers", lambda *args: False),  # as on another torch
            mock.patch("torch.get_num_threads", lambda: 48),
        ):
            self.assertEqual(
                self.compare(family, [([], [mp4_clip(320, 240, 32, fps=2)])])[1]["video_stream"], 1
            )
        resizes = [name for name in calls.names if "upsample" in name]
        self.assertTrue(resizes)
        others = [name for name in calls.names if "upsample" not in name and "demuxer" not in name]
        self.assertLessEqual(len(others), most, others)

    @parameterized.expand(TOWERS[1:])
    def test_odd_and_broken_media_then_a_good_request(self, family):
        requests = [([image], []) for image in odd_images()] + [([], [clip]) for clip in odd_clips()]
        outcomes, _ = self.compare(family, [*requests, ([images()["jpeg"]], [clips()["gif"]])])
        self.assertIn(ValueError, outcomes)
        with parts.setting("on"), contextlib.closing(parts.Processor(family)) as processor:
            ours = [outcome(processor.prepared, *request) for request in requests]
        self.assertEqual(
            [one for one in ours if isinstance(one, type) and not issubclass(one, ValueError)], []
        )
        self.assert_all_served(outcomes[-1:])

    @parameterized.expand(
        [
            *product(
                ["qwen2_5_vl", "qwen3_vl"],
                [
                    {
                        "image": {"max_pixels": 70000, "min_pixels": 9000},
                        "video": {"fps": 5, "max_pixels": 40000},
                    },
                    {
                        "image": {"resample": 2},
                        "video": {"nframes": 6, "resized_height": 112, "resized_width": 224},
                    },
                ],
            ),
            *product(
                TOWERS[1:],
                [
                    {
                        "image": {"do_normalize": False},
                        "video": {"size": {"shortest_edge": 999, "longest_edge": 99999}},
                    },
                    {
                        "image": {"image_mean": [0.1, 0.2, 0.3], "do_rescale": False},
                        "video": {"max_frames": 4},
                    },
                    {"image": {"temporal_patch_size": 3, "merge_size": 1}, "video": {"resample": 0}},
                ],
            ),
            ("qwen3_vl", {"video": {"cap_pixels_per_frame": True}}),
            ("glm4v", {"video": {"fps": 1, "max_tokens_per_frame": 20}}),
        ]
    )
    def test_process_config(self, family, config):
        requests = [([images()["jpeg"]], []), ([], [clips()["plain"]])]
        outcomes, calls = self.compare(family, requests, UNCHECKED, mm_process_config=config)
        self.assert_all_served(outcomes[1:])
        is_capped = "cap_pixels_per_frame" in config["video"]  # whose size only transformers knows
        self.assertEqual((calls["pixels"], calls["video_stream"]), (2 - is_capped, 1))

    @parameterized.expand(
        [
            ({"mm_process_config": {"image": {"do_resize": False}}},),
            ({"mm_process_config": {"image": {"do_normalize": False, "do_rescale": False}}},),
            ({"mm_process_config": {"image": {"patch_size": 7}}},),
        ]
    )
    def test_options_that_are_not_covered(self, options):
        outcomes, calls = self.compare("qwen2_5_vl", [([images()["no resize"]], [])], UNCHECKED, **options)
        self.assert_all_served(outcomes)
        self.assertNotIn("pixels", calls)

    @parameterized.expand(["qwen3_vl", "glm4v"])
    def test_each_patch_alone(self, family):
        prefix = "glm" if family == "glm4v" else "qwen"
        for name in ("media", "video_stream", "pixels"):
            _, calls = self.compare(
                family, [([], [clips()["plain"]])], f"on,-fixes,-chat_prefix,-{prefix}_{name}"
            )
            self.assertNotIn(name, calls)

    def test_cached_images_and_one_worker(self):
        options = {"mm_preprocess_cache_size_mb": 64, "mm_processor_worker_num": 1}
        outcomes, calls = self.compare(
            "qwen2_5_vl", [([images()["jpeg"], images()["rgba"]], [])] * 2, **options
        )
        self.assert_all_served(outcomes)
        self.assertEqual(calls["pixels"], 1)

    def test_frames_that_are_already_decoded(self):
        frames = torch.randint(0, 256, (5, 60, 90, 3), dtype=torch.uint8)
        outcomes, calls = self.compare(
            "glm4v", [([], [frames]), ([], [frames.numpy()]), ([], [frames.float()])]
        )
        self.assert_all_served(outcomes)
        self.assertEqual(calls["pixels"], 2)

    @parameterized.expand(["qwen3_vl", "glm4v"])
    def test_the_limit_on_decoded_bytes_counts_the_whole_clip(self, family):
        from sglang.srt.utils.video_decoder import VideoDecoderWrapper

        has_limit = hasattr(VideoDecoderWrapper, "_check_batch_size")  # from 1.0 on
        name = "sglang.srt.multimodal.media_budget.MAX_DECODED_BYTES"
        with mock.patch(name, 320 * 240 * 3 * 5) if has_limit else contextlib.nullcontext():
            [result], _ = self.compare(family, [([], [clips()["plain"]])])
        self.assertEqual(isinstance(result, type) and issubclass(result, ValueError), has_limit)

    def test_pillow_without_the_direct_copy(self):
        self.assertTrue(pillow._can_paste())
        with mock.patch.object(pillow, "_can_paste", return_value=False):
            self.assertEqual(self.compare("glm4v", [([images()["jpeg"]], [])])[1]["pixels"], 1)
