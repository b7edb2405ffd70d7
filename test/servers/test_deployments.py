"""A fine-tune starts under `on,strict`, with SGLang's warm-up. `test_route_contract.py` has other servers."""

import pytest

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import family_named
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support.faults import edited_checkpoint
from support.forked import ForkedServer
from support.servers import QUICK_BOOT, ServerTestCase, ask, flush

IMAGES = [data_url(encode_image(picture(280, 280, seed))) for seed in range(2)]


@pytest.mark.also_on("older_sglang_rarely")
class TestDeployments(ServerTestCase):
    def serve(self, model, *flags):
        server = self.enterContext(ForkedServer(model, "on,strict", flags, QUICK_BOOT))
        self.assertTrue(server.get("/health_generate").ok)
        return server

    def post(self, server, route, body):
        reply = server.post(route, body)
        self.assertTrue(reply.ok, reply.text)
        return reply.json()

    def test_a_fine_tune_that_generates(self):
        edits = {
            "processor_config": {"processor_class": "Qwen2VLProcessor"},
            "tokenizer_config": {"return_tensors": "pt"},
        }
        flags = ["--dtype", "float32", "--mm-process-config", '{"video": {"min_pixels": 3136}}']
        server = self.serve(edited_checkpoint("qwen2_5_vl", weights=True, **edits), *flags)
        family, clips = family_named("qwen2_5_vl"), [mp4_clip(112, 112, 8, 2, seed) for seed in range(2)]

        with self.subTest("a row of a batch is answered as it is alone"):
            alone = answers.request(family, videos=clips[:1]) | {"video_config": {"nframes": 2}}
            batch = alone | {
                "text": [alone["text"], family.prompt(images=1)],
                "image_data": [None, IMAGES[0]],
                "video_data": [alone["video_data"][0], None],
            }
            row = answers.logprobs(self.post(server, "/generate", batch)[0])
            flush(server)
            self.assertLess(answers.largest_difference(row, ask(server, alone)), 1e-4)

        with self.subTest("a video without its start token takes no other prompt's prefix"):
            bare = answers.request(family, videos=clips[:1]) | {"text": "Look: <|video_pad|> What is this?"}
            longer = answers.request(family, videos=clips) | {"text": bare["text"] + family.video_mark}
            cold = ask(server, bare)
            flush(server)
            ask(server, longer)
            self.assertLess(answers.largest_difference(cold, ask(server, bare)), 1e-4)
        self.assertIn("video_time", server.fixes())
