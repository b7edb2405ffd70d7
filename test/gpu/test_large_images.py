"""Large images, and many of them, are resized and kept where stock has them."""

import asyncio
from unittest import mock

import pytest
from parameterized import parameterized
from PIL import Image

from pretend_gpu.ledger import counting
from sglang_vl_fastpath.testing.samples import encode_image
from support import TestCase, needs_gpu, needs_sglang
from support.cards import this_card
from support.faults import serving


def flat_image(width, height, shade=0):
    return encode_image(Image.new("RGB", (width, height), (shade, 90, 9)))


@needs_gpu
@needs_sglang
@pytest.mark.any_card
class TestLargeImages(TestCase):
    @parameterized.expand(["qwen2_5_vl", "glm4v"])
    def test_a_photo_past_the_budget_of_one_call_stays_on_the_gpu(self, family):
        # A small budget makes a small photo large. The pretend GPU would take minutes for a phone's.
        self.enterContext(mock.patch("sglang_vl_fastpath.processor.patchify.GPU_BYTES_A_CALL", 1 << 20))
        with serving(family, "on") as processor, counting() as counts:
            output = asyncio.run(processor.process(processor.family.prompt(1), [flat_image(600, 400)]))
        self.assertEqual(counts["bytes down"], output.mm_items[0].feature.nbytes)

    def test_images_that_take_several_calls_all_go_into_the_pool(self):
        self.enterContext(mock.patch("sglang_vl_fastpath.processor.patchify.GPU_BYTES_A_CALL", 8 << 20))
        images = [flat_image(320, 256, shade) for shade in range(5)]
        with serving("qwen3_vl", "on") as processor:
            output = asyncio.run(processor.process(processor.family.prompt(5), images))
            pooled = [hasattr(item.feature, "proxy_state") for item in output.mm_items]
            processor.contents(output)
        self.assertEqual(pooled, [this_card() == "h100"] * 5)
