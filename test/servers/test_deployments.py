"""A generating, an embedding and a reranking server each start under `on,strict`, with SGLang's warm-up."""

import pytest
from transformers import AutoTokenizer

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import family_named
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support.faults import edited_checkpoint
from support.forked import ForkedServer
from support.servers import QUICK_BOOT, ServerTestCase, ask, flush

IMAGES = [data_url(encode_image(picture(280, 280, seed))) for seed in range(2)]
# As a reranker's template does, it renders a query and a document, and no chat's messages.
RERANKER = """<|im_start|>system
The answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
{% for side in (query, document) %}{% for part in side or () %}
{%- if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>
{%- elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>
{%- else %}{{ part.text }}{% endif -%}
{% endfor %}
{% endfor %}<|im_end|>
<|im_start|>assistant
"""


def reranker():
    model = edited_checkpoint("qwen3_vl", weights=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = RERANKER
    tokenizer.save_pretrained(model)
    return model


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

    def test_an_embedding_server(self):
        server = self.serve(edited_checkpoint("qwen3_vl", weights=True), "--is-embedding")
        found = self.post(server, "/v1/embeddings", {"input": [{"image": url} for url in IMAGES]})
        first, second = (row["embedding"] for row in found["data"])
        self.assertNotEqual(first, second)
        self.assertIn("chat_prefix", set().union(*server.patches("using").values()))

    def test_a_reranker(self):
        server = self.serve(reranker())
        documents = [[{"type": "image_url", "image_url": {"url": url}}] for url in IMAGES]
        self.assertEqual(
            len(self.post(server, "/v1/rerank", {"query": "a field", "documents": documents})), 2
        )
        self.assertIn("chat_prefix", set().union(*server.patches("using").values()))
        unplaced = server.post("/generate", {"text": "No placeholder", "image_data": IMAGES[0]})
        self.assertEqual(unplaced.status_code, 400)
