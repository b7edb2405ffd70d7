"""A reply says what the model saw, if its request asks.

`test_route_contract.py` tries that on every route.
"""

import json

import pytest
from PIL import Image

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import family_named
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support.route_bodies import FAMILY, part, user
from support.servers import ServerTestCase, live

ASK = {"mm_processor_kwargs": {"return_media_details": True}}
PAGE = data_url(encode_image(Image.new("RGBA", (330, 250)), "PNG"), "image/png")
PHOTO = data_url(encode_image(picture(640, 320)))
CLIP = data_url(mp4_clip(96, 64, 4, 2), "video/mp4")
OF_THE_PAGE = {
    "kind": "image",
    "index": 0,
    "source_width": 330,
    "source_height": 250,
    "width": 320,
    "height": 256,
    "tokens": 80,
    "fixes": ["clear_background"],
}


@pytest.mark.also_on("older_sglang_rarely")
class TestMediaDetails(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.server = live(FAMILY, "exact,+fixes")

    def post(self, path, body):
        reply = self.server.post(path, {"model": str(parts.checkpoint(FAMILY)), **body})
        self.assertTrue(reply.ok, reply.text)
        if not body.get("stream"):
            return reply.json()
        return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]

    def test_a_chat_has_its_items_in_the_prompts_order(self):
        content = part("video", CLIP), part("image", PAGE), part("image", PHOTO)
        body = {"messages": user(*content), "max_tokens": 3, "temperature": 0}
        new, cached = (self.post("/v1/chat/completions", body | ASK) for _ in range(2))
        clip, page, photo = new["sglext"]["media_details"]
        self.assertEqual(page, OF_THE_PAGE)
        self.assertEqual((photo["index"], photo["width"], photo["fixes"]), (1, 640, []))
        self.assertEqual((clip["kind"], clip["index"], clip["frame_seconds"]), ("video", 0, [0, 0.5, 1, 1.5]))
        self.assertEqual(cached["sglext"], new["sglext"])

        plain = self.post("/v1/chat/completions", body)
        self.assertEqual(plain.keys(), new.keys() - {"sglext"})
        self.assertEqual(plain["choices"], cached["choices"])

    def test_several_samples_and_a_stream_have_it_once(self):
        body = ASK | {"messages": user(part("image", PAGE)), "max_tokens": 3, "n": 2}
        self.assertEqual(self.post("/v1/chat/completions", body)["sglext"], {"media_details": [OF_THE_PAGE]})
        chunks = self.post("/v1/chat/completions", body | {"stream": True})
        found = [chunk["sglext"]["media_details"] for chunk in chunks if chunk.get("sglext")]
        self.assertEqual(found, [[OF_THE_PAGE]])

    def test_each_row_and_sample_of_a_batch_has_its_own(self):
        prompt = family_named(FAMILY).prompt
        batch = ASK | {
            "text": [prompt(images=1), "Words alone", prompt(images=1)],
            "image_data": [PHOTO, None, PAGE],
        }
        for samples, streams in ((1, False), (2, False), (2, True)):
            with self.subTest((samples, streams)):
                sampling = {"max_new_tokens": 3, "n": samples}
                answers = self.post("/generate", batch | {"sampling_params": sampling, "stream": streams})
                answers = [answer for answer in answers if "media_details" in answer["meta_info"]]
                answers.sort(key=lambda answer: answer.get("index", 0))
                widths = [
                    [entry["width"] for entry in answer["meta_info"]["media_details"]] for answer in answers
                ]
                self.assertEqual(widths, [[640]] * samples + [[]] * samples + [[320]] * samples)
