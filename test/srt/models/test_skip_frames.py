"""Skipping frames changes no pixel. The oracle is stock, or for MPEG-TS our decoding of every frame."""

import io
import random
from fractions import Fraction
from unittest import mock

import av
import numpy as np
import pytest
import torch
from parameterized import parameterized
from torchcodec.decoders import VideoDecoder

import sglang_vl_fastpath
from sglang_vl_fastpath.processor.video import references, skipping
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.samples import picture
from support import TestCase, outcome
from support.faults import clip_that_changes_resolution, intra_refresh_clip, serving

FAMILY = "qwen2_vl"
SMALL = {"mm_process_config": {"video": {"min_pixels": 3136}}}
SKIPPING = "exact,-media_cache"
PYRAMID = "bframes=3:b-adapt=0:scenecut=0:keyint=30"


def encode(codec, settings, format="mp4", frames=90, gaps=(1,), first_pts=0, pixels="yuv420p", width=112):
    """A clip in which every frame differs. A negative `first_pts` gives an MP4 an edit list."""
    file = io.BytesIO()
    scene = np.asarray(picture(width + 2 * frames, 84))
    options = {f"{codec.removeprefix('lib')}-params": settings, "preset": "veryfast"}
    if codec == "libx265":
        options["x265-params"] += ":log-level=none:pools=none:frame-threads=1"
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=30, options=options if "x26" in codec else {})
        stream.width, stream.height, stream.pix_fmt = width, 84, pixels
        pts, packets = first_pts, []
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(scene[:, 2 * index :][:, :width].copy(), "rgb24")
            frame.pts, frame.time_base = pts, Fraction(1, 30)
            pts += gaps[index % len(gaps)]
            packets += stream.encode(frame)
        packets += stream.encode()
        if any(packet.dts > packet.pts for packet in packets):  # x265 gets this wrong with temporal layers
            for number, packet in enumerate(packets):
                packet.dts = first_pts + number - 8
        container.mux(packets)
    return file.getvalue()


def random_clip(rng, codec, format):
    settings = {"bframes": rng.choice([1, 2, 3, 7]), "b-adapt": rng.choice([0, 0, 1]), "scenecut": 0}
    settings |= {"keyint": rng.choice([12, 25, 250]), "open-gop": rng.randint(0, 1), "ref": rng.randint(1, 4)}
    if codec == "libx264":
        settings |= {"b-pyramid": rng.choice(["none", "strict", "normal"]), "slices": rng.choice([1, 3])}
        settings |= {"interlaced": int(rng.random() < 0.15), "aud": rng.randint(0, 1), "weightb": 1}
    else:
        settings |= {"b-pyramid": rng.randint(0, 1), "temporal-layers": rng.choice([0, 0, 2, 3, 4])}
        settings |= {"repeat-headers": rng.randint(0, 1)}
        if settings["temporal-layers"] > 2:  # x265 then needs a whole pyramid
            settings |= {"bframes": 2 ** (settings["temporal-layers"] - 1) - 1, "b-pyramid": 1, "b-adapt": 0}
    return encode(
        codec,
        ":".join(f"{name}={value}" for name, value in settings.items()),
        format,
        frames=rng.randint(50, 110),
        gaps=rng.choice([(1,), (1,), (1, 1, 3, 1, 7)]),
        first_pts=rng.choice([0, 0, 0, -7]) if format == "mp4" else 0,
        pixels=rng.choice(["yuv420p", "yuv420p", "yuv420p10le"]),
        width=rng.choice([112, 128]),
    )


def prepared(setting, clips, **options):
    """Each clip's result, and for how many of them frames were skipped."""
    with serving(FAMILY, setting, **SMALL | options) as processor:
        results = [outcome(processor.prepared, [], [clip]) for clip in clips]
        return results, {patch.name: patch.calls for patch in sglang_vl_fastpath.status()}["skip_frames"]


@pytest.mark.also_on("system_ffmpeg")
class TestSkipFrames(TestCase):
    @parameterized.expand(
        [(codec, format) for codec in ("libx264", "libx265") for format in ("mp4", "matroska")]
    )
    def test_any_settings_of_the_encoder(self, codec, format):
        rng = random.Random(codec + format)
        clips = [random_clip(rng, codec, format) for _ in range(12)]
        ours, skipped = prepared(SKIPPING, clips)
        for own, stock in zip(ours, prepared("off", clips)[0]):
            if stock is not RuntimeError:  # it can lose the last frame of an open GOP
                assert_identical(own, stock)
        self.assertGreaterEqual(skipped, 5)

    def test_an_open_gop_that_starts_just_before_the_end(self):
        clip = encode("libx264", f"{PYRAMID}:open-gop=1:keyint=25", frames=103)
        last = VideoDecoder(clip)[:][-1]  # this decodes from the start
        with serving(FAMILY, SKIPPING, **SMALL) as processor:
            ours = processor.prepared([], [clip])["items"][0]["feature"]
            listed = processor.prepared([], [torch.stack([last, last])])["items"][0]["feature"]
        final_frames = (
            feature[-len(listed) :].unflatten(1, (3, 2, -1))[:, :, 1] for feature in (ours, listed)
        )
        assert_identical(*final_frames)

    @parameterized.expand(["libx264", "libx265"])
    def test_mpeg_ts(self, codec):
        rng = random.Random(codec)
        clips = [random_clip(rng, codec, "mpegts") for _ in range(6)]
        ours, skipped = prepared(f"{SKIPPING},+frame_order", clips)
        assert_identical(ours, prepared(f"{SKIPPING},+frame_order,-skip_frames", clips)[0])
        self.assertGreaterEqual(skipped, 3)

    def test_half_of_a_pyramid_is_left_out(self):
        take = skipping.SkippingPlan.take_packet
        with mock.patch.object(skipping.SkippingPlan, "take_packet", autospec=True, side_effect=take) as spy:
            prepared(SKIPPING, [encode("libx264", PYRAMID, frames=120)])
        self.assertIn(spy.call_count, range(30, 61))

    def test_a_doubt_means_decoding_everything(self):
        doubtful = {
            "interlaced": encode("libx264", f"{PYRAMID}:interlaced=1"),
            "needs other frames": intra_refresh_clip(),
            "edit list": encode("libx264", PYRAMID, first_pts=-7),
            "every frame": encode("libx264", "bframes=0"),
            "H.264 or HEVC": encode("mpeg4", ""),
            "stock's seeking": encode("libx264", PYRAMID, "mpegts"),
        }
        for cause, clip in doubtful.items():
            with self.subTest(cause), serving(FAMILY, SKIPPING, **SMALL) as processor:
                outcome(processor.prepared, [], [clip])
                self.assertNotIn("skip_frames", parts.used())
                self.assertIn(cause, str(sglang_vl_fastpath._engine.applied("skip_frames").left_to_stock))

    def test_a_clip_that_is_cut_short_or_changes_its_size(self):
        whole = encode("libx264", PYRAMID, "matroska")
        parts_of_two_sizes = [encode("libx264", PYRAMID, "mpegts", 40, first_pts=0, width=112)]
        parts_of_two_sizes.append(encode("libx264", PYRAMID, "mpegts", 40, first_pts=50, width=128))
        clips = [whole[: len(whole) * 2 // 3], b"".join(parts_of_two_sizes), clip_that_changes_resolution()]
        setting = f"{SKIPPING},+frame_order"
        assert_identical(prepared(setting, clips)[0], prepared(f"{setting},-skip_frames", clips)[0])

    def test_a_failure_in_pyav_costs_no_request(self):
        clips = [encode("libx264", PYRAMID)]
        with mock.patch.object(av, "open", side_effect=TypeError):
            ours, skipped = prepared(SKIPPING, clips)
        assert_identical((ours, skipped), (prepared("off", clips)[0], 0))

    def test_film_grain_keeps_its_packet(self):
        timing, grain = b"\1\2ab", b"\x13\1c"
        for messages, is_needed in ((timing, False), (grain, True), (timing + grain, True)):
            self.assertEqual(
                references._h264_unit(memoryview(b"\6" + messages + b"\x80")).is_needed, is_needed
            )
