"""Media travels as 8-bit pixels, and the tower gets stock's input bit for bit."""

import os
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
from parameterized import parameterized
from PIL import Image

from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.processor.hooks import switching
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, assert_same_media
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import TestCase
from support.faults import process, serving
from support.prefill import SPANNING, fresh, prepared

BYTES = "off,+byte_pixels,+qwen_pixels,+glm_pixels"
AS_STOCK = "on,-fixes,-chat_prefix"
IMAGE = encode_image(picture(320, 240))


def tower_input(family, setting, requests):
    from sglang.srt.managers import mm_schedule

    model, seen = prepared(family)[0], []
    mm_schedule.init_mm_embedding_cache(0)
    with parts.setting(setting), model.visual.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        rows = path.embed(model, *((ids, inputs, 0, len(ids)) for ids, inputs in requests))
        return (seen, rows), parts.used()


def sent(processor, images=(), videos=()):
    return process(processor, processor.family.prompt(len(images), len(videos)), images, videos).mm_items


def identities(processor, *request):
    return [(item["hash"], item["pad_values"]) for item in processor.prepared(*request)["items"]]


class TestBytePixels(TestCase):
    @parameterized.expand(product(FAMILIES, ((AS_STOCK, AS_STOCK), (AS_STOCK, "off"))))
    def test_the_tower_gets_stocks_input(self, family, senders):
        """Also where bytes and values meet in one batch, as with a client's preprocessed input."""
        names = ("both", "images", "two sizes")
        stock, _ = tower_input(family, "off", [fresh(family, name) for name in names])
        requests = [fresh(family, name, sender) for name, sender in zip(names, senders * 2)]
        ours, used = tower_input(family, BYTES, requests)
        self.assertIn("byte_pixels", used)
        for item in requests[0][1].mm_items:  # kept as it came, for a prefill after a retraction
            self.assertEqual(item.feature.dtype, torch.uint8)
        if "off" not in senders:
            return assert_identical(ours, stock)
        # Stock encodes the image that two of these requests share once.
        self.assertLessEqual(
            {tuple(row.tolist()) for row in stock[0][0]}, {tuple(row.tolist()) for row in ours[0][0]}
        )
        assert_identical(ours[0][1:], stock[0][1:])

    @parameterized.expand(product(TOWERS, ("on", "on,-media_cache")))
    def test_a_byte_for_each_value(self, family, setting):
        with serving(family, setting) as processor:
            image, video = sent(processor, [IMAGE], [mp4_clip(160, 96, 8, fps=2)])
            area = FAMILIES[family].patch_size ** 2
            self.assertEqual(image.feature.nbytes, 3 * area * int(image.image_grid_thw.prod()))
            self.assertEqual(video.feature.nbytes, 3 * 2 * area * int(video.video_grid_thw.prod()))
            if processor.cache:
                self.assertLess(
                    processor.cache.store.size, 1.1 * (image.feature.nbytes + video.feature.nbytes)
                )

    @parameterized.expand(TOWERS)
    def test_equal_media_share_an_identity_whether_they_hit_or_miss(self, family):
        request, found = ([IMAGE], [mp4_clip(160, 96, 8, fps=2)]), []
        for setting in ("on", "on,-media_cache", "on,-media_cache,-early_hash"):
            with serving(family, setting) as processor:
                found += [(identities(processor, *request), identities(processor, [IMAGE])) for _ in range(2)]
        self.assertEqual(found, found[:1] * 6)

    @parameterized.expand(product(TOWERS, ("on", "on,-media_cache")))
    def test_the_same_bytes_in_another_shape_or_with_other_settings_do_not(self, family, setting):
        grey = [encode_image(Image.new("RGB", size, "grey"), "PNG") for size in ((448, 224), (224, 448))]
        found = []
        for config in ({}, {"image": {"image_mean": [0.1, 0.2, 0.3]}}):
            with serving(family, setting, mm_process_config=config) as processor:
                self.assertTrue(torch.equal(*(sent(processor, [one])[0].feature for one in grey)))
                found += [identities(processor, [one])[0] for one in grey]
        self.assertEqual(len(set(found)), 4)

    def test_nor_do_the_same_frames_at_other_times(self):
        with serving("qwen2_5_vl", "on") as processor:
            [video] = sent(processor, [], [mp4_clip(160, 96, 8, fps=2)])
            hashes = set()
            for seconds in (1.0, 2.0):
                data = video.model_specific_data | {"second_per_grid_ts": torch.tensor([seconds])}
                item = type(video)(modality=video.modality, feature=video.feature, model_specific_data=data)
                item.set_pad_value()
                hashes.add(item.hash)
        self.assertEqual(len(hashes), 2)

    @parameterized.expand(product(("qwen2_5_vl", "qwen3_vl"), (0, 64)))
    def test_settings_that_change_under_a_living_processor(self, family, sglangs_cache):
        results = []
        for setting in ("off", "on"):
            with serving(family, setting, mm_preprocess_cache_size_mb=sglangs_cache) as processor:
                results.append([processor.prepared([IMAGE]) for _ in range(2)])
                processor.sglang.image_config = {"image_std": [0.3, 0.4, 0.5]}
                results[-1].append(processor.prepared([encode_image(picture(320, 240, 1))]))
        assert_same_media(*reversed(results))

    @parameterized.expand(["exact", "on,-byte_pixels", "on,-qwen_pixels"])
    def test_it_is_off(self, setting):
        with serving("qwen2_5_vl", setting) as processor:
            self.assertTrue(sent(processor, [IMAGE])[0].feature.is_floating_point())

    def test_values_that_are_no_table_go_as_they_are(self):
        with serving("qwen2_5_vl", "on") as processor:
            items = sent(processor, [], [torch.rand(4, 3, 56, 56) * 255])
            self.assertEqual(len(items), 1 if "qwen2_5_vl" in SPANNING else 2)  # one for each time step
            for item in items:
                self.assertNotIn(byte_tables.KEY, item.model_specific_data)
                self.assertTrue(item.feature.is_floating_point())

    @parameterized.expand([("on", False), ("on,+byte_pixels", True)])
    def test_other_nodes_get_bytes_once_it_is_named(self, setting, expected):
        parts.start_ranks()
        from sglang.srt import runtime_context

        def on_two_nodes(*args, decide=switching.may_send_bytes):
            with mock.patch.object(runtime_context, "get_parallel", lambda: SimpleNamespace(nnodes=2)):
                return decide(*args)

        with (
            mock.patch.object(switching, "may_send_bytes", on_two_nodes),
            serving("glm4v", setting) as processor,
        ):
            self.assertEqual(sent(processor, [IMAGE])[0].feature.dtype == torch.uint8, expected)

    @parameterized.expand(["qwen2_5_vl", "qwen3_vl"])
    def test_sglangs_float32_feature_buffer(self, family):
        from sglang.srt.managers import mm_utils

        def delivered(setting):
            with serving(family, setting) as processor:
                return path.deliver(processor, process(processor, processor.family.prompt(1), [IMAGE]))

        stock, _ = tower_input(family, "off", [delivered("off")])
        with (
            mock.patch.dict(os.environ, SGLANG_MM_BUFFER_SIZE_MB="8"),
            mock.patch.object(mm_utils, "_GPU_FEATURE_BUFFER", torch.empty(1 << 21)),
        ):
            request = delivered("on")
        self.assertEqual(request[1].mm_items[0].feature.dtype, torch.float32)
        assert_identical(tower_input(family, BYTES, [request])[0], stock)
