"""An encoder server's own preprocessor gets the checks, the fixes and the cache."""

import asyncio
import contextlib
import functools
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
from parameterized import parameterized
from PIL import Image

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import data_url, encode_image, gif_clip, picture
from support import TestCase, outcome
from support.faults import clip_that_changes_resolution, numbered_clip, serving
from support.work import counting_work

UNKNOWN = "unknown"
IMAGES = [data_url(encode_image(picture(320, 240, seed))) for seed in range(3)]
CLIPS = [data_url(gif_clip(112, 84, frames), "video/gif") for frames in (12, 7)]


@contextlib.contextmanager
def encoder(family, setting):
    """Yields a function that prepares items of one kind, as the server does before its tower."""
    parts.start_ranks()
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.disaggregation.encoder import preprocessor, server  # noqa: F401
    from sglang.srt.disaggregation.encoder.receiver import MMReceiverBase
    from sglang.srt.managers.io_struct import GenerateReqInput

    with parts.setting(setting):
        arguments = parts.publish(family, encoder_only=True)
        config = preprocessor.EncoderMediaProcessorConfig()
        own = preprocessor.EncoderPreprocessor(arguments, ModelConfig.from_server_args(arguments), config)

        def prepare(kind, items, salt=None):
            """The items go through a language server's own code, unless it is one without the package."""
            if salt != UNKNOWN:
                request = GenerateReqInput(text="", cache_salt=salt, **{f"{kind}_data": items})
                entries = MMReceiverBase._extract_url_data(SimpleNamespace(), request)
                items = [{key: one for key, one in entry.items() if key != "modality"} for entry in entries]
            return dict(
                asyncio.run(own.process_mm_items(items, preprocessor.Modality[kind.upper()])).mm_inputs
            )

        prepare.cache = getattr(getattr(own, "fastpath", None), "cache", None)
        try:
            yield prepare
        finally:
            parts.publish()
            if prepare.cache:
                prepare.cache.store.close()


@functools.cache
def faulty(name):
    """The kind of media, and an item with the fault of that fix."""
    clear = Image.new("RGBA", (224, 168))
    clear.paste(picture(100, 100), (20, 20))
    ramp = Image.fromarray(np.arange(1 << 16, dtype=np.uint16).reshape(256, 256))
    return {
        "clear_background": lambda: ("image", data_url(encode_image(clear, "PNG"))),
        "deep_grey": lambda: ("image", data_url(encode_image(ramp, "PNG"))),
        "image options": lambda: (
            "image",
            {"url": data_url(encode_image(picture(900, 700))), "max_pixels": 100000},
        ),
        "video options": lambda: (
            "video",
            {"url": data_url(gif_clip(224, 168, 40), "video/gif"), "max_frames": 4},
        ),
        "qwen3_video_size": lambda: ("video", data_url(gif_clip(1280, 720, 4), "video/gif")),
        "frame_order": lambda: ("video", data_url(numbered_clip(40, "avi", 2), "video/avi")),
        "frame_lists": lambda: (
            "video",
            f"data:video/jpeg;base64,{','.join(url.split(',')[1] for url in IMAGES)}",
        ),
        "single_frame": lambda: ("video", data_url(encode_image(picture(224, 168), "GIF"), "video/gif")),
        "video_time": lambda: ("video", data_url(gif_clip(112, 84, 5), "video/gif")),
    }[name]()


class TestEncoder(TestCase):
    @parameterized.expand(TOWERS[:3])
    def test_hits_and_misses_are_stocks(self, family):
        turns = [
            ("image", IMAGES[:1]),
            ("image", IMAGES[::-1] * 2),
            ("video", CLIPS[:1]),
            ("video", CLIPS[::-1]),
        ]
        with encoder(family, "off") as prepare:
            stock = [prepare(*turn) for turn in turns]
        with encoder(family, "on,-fixes") as prepare:
            assert_identical([prepare(*turn) for turn in turns], stock)
            with counting_work() as work:
                assert_identical([prepare(*turn) for turn in turns], stock)
            self.assertEqual((work["images decoded"], work["videos opened"], prepare.cache.misses), (0, 0, 5))
            self.assertLessEqual({"media_cache", "qwen_checks"}, parts.used())

    @parameterized.expand(
        [
            *product(("qwen3_vl", "qwen2_vl"), ("clear_background", "deep_grey", "image options")),
            ("qwen3_vl", "qwen3_video_size"),
            ("qwen2_5_vl", "video options"),
            *product(["qwen2_5_vl"], ("video_time", "frame_order", "frame_lists", "single_frame")),
        ]
    )
    def test_a_fix_gives_what_it_gives_on_any_other_server(self, family, name):
        from sglang.srt.managers.io_struct import ImageData, VideoData

        kind, item = faulty(name)
        sent = item
        if isinstance(item, dict):
            options = {key: value for key, value in item.items() if key != "url"}
            sent = (ImageData if kind == "image" else VideoData)(item["url"], preprocess_kwargs=options)
        with serving(family, "on") as processor:
            [expected] = processor.prepared(**{f"{kind}s": [sent]})["items"]

        def agrees(made):
            pixels = made["pixel_values" + "_videos" * (kind == "video")].to(expected["feature"].dtype)
            data = {key: value for key, value in expected["model_specific_data"].items() if key in made}
            return torch.equal(pixels, expected["feature"]) and all(
                made[key].equal(data[key]) for key in data
            )

        with encoder(family, "on,-fixes") as prepare:
            stock = outcome(prepare, kind, [item])
            self.assertTrue(isinstance(stock, type) or not agrees(stock))
        with encoder(family, "on") as prepare:
            self.assertEqual([agrees(prepare(kind, [item])) for _ in range(2)], [True, True])

    def test_salts_stay_apart_and_an_unknown_one_gets_no_cache(self):
        with encoder("qwen3_vl", "on") as prepare:
            decodes = []
            for salt in ("a", "b", "a", None, None, UNKNOWN, UNKNOWN):
                with counting_work() as work:
                    prepare("image", IMAGES[:1], salt)
                decodes.append(work["images decoded"])
        self.assertEqual(decodes, [1, 1, 0, 1, 0, 1, 1])

    def test_a_language_server_passes_on_a_requests_own_options(self):
        parts.start_ranks()
        from sglang.srt.disaggregation.encoder.receiver import MMReceiverBase
        from sglang.srt.managers.io_struct import GenerateReqInput

        request = GenerateReqInput(text="", image_data=IMAGES[:1], video_data=CLIPS[:1])
        request.images_config, request.video_config = {"max_pixels": 5000}, {"fps": 1}
        for setting, expected in (("on,-fixes", [None, None]), ("on", [5000, 1])):
            with parts.setting(setting):
                image, video = MMReceiverBase._extract_url_data(SimpleNamespace(), request)
            self.assertEqual([image.get("max_pixels"), video.get("fps")], expected)

    @parameterized.expand(["qwen3_vl", "qwen2_vl"])
    def test_bad_media_is_the_clients_fault_and_is_not_kept(self, family):
        with encoder(family, "on") as prepare:
            with self.assertRaisesRegex(ValueError, "video cannot be decoded"):
                prepare("video", [data_url(clip_that_changes_resolution(), "video/mp2t")])
            self.assertEqual(prepare.cache.store.size, 0)
            with self.assertRaisesRegex(Exception, "hash mismatch"):
                prepare("image", [IMAGES[0]])
                prepare("image", [{"url": IMAGES[0], "content_hash": "sha256:" + "0" * 64}])
