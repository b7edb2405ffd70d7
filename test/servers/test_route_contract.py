"""On every route an image, a video, an option and a salt are followed or refused by name.

The tower's passes tell which: it runs for what is new to it, and not for a request that it has just seen.
The table in docs/routes.md is what these tests find. Each server starts under `on,strict`, with its warm-up.
"""

import itertools
import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from sglang_vl_fastpath.processor.routes.table import ROUTES, SAGEMAKER
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.families import family_named
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support import route_bodies
from support.faults import edited_checkpoint
from support.fixes import is_old_line
from support.forked import ForkedServer
from support.route_bodies import BODIES, EMBEDS, FAMILY, GENERATES, RERANKS, part
from support.servers import QUICK_BOOT, ServerTestCase, passes_during, prefilled

MANUAL = Path(__file__).parents[2] / "docs/routes.md"
OPTION = {"mm_processor_kwargs": {"max_pixels": 20000}}
DETAILS = {"mm_processor_kwargs": {"return_media_details": True}}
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
ENGINE = """
import argparse, json, sys, time
import sglang, sglang_vl_fastpath
from sglang.srt.server_args import ServerArgs
from sglang_vl_fastpath.testing.samples import data_url, encode_image, picture
import torch

ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
engine = sglang.Engine(server_args=ServerArgs.from_cli_args(parser.parse_args()))

def tokens(kind, item, **fields):
    prompt = f"<|vision_start|><|{kind}_pad|><|vision_end|>?"
    fields[f"{kind}_data"] = [item]
    info = engine.generate(prompt, {"max_new_tokens": 1}, **fields)["meta_info"]
    return info.get("media_details", (info["prompt_tokens"], info["cached_tokens"]))

url = data_url(encode_image(picture(320, 256)))
pair = torch.full((4, 3, 64, 64), 200.0), {"fps": 2, "frames_indices": [0, 1, 2, 3], "total_num_frames": 4}
ask = {"return_media_details": True}
ready = {"format": "processor_output", "image_grid_thw": torch.tensor([[1, 2, 2]])}
found = {
    "preprocessed": tokens("image", ready | {"pixel_values": torch.zeros(4, 1536)}, mm_processor_kwargs=ask),
    "image": tokens("image", url),
    "again": tokens("image", url),
    "video": tokens("video", pair),
    "own option": tokens("image", {"url": url, "max_pixels": 20000}),
    "option": tokens("image", url, mm_processor_kwargs={"max_pixels": 20000}),
    "details": tokens("video", pair, mm_processor_kwargs=ask),
    "salt": tokens("image", url, cache_salt="a"),
}
print("FOUND", json.dumps(found), "END", flush=True)
time.sleep(600)
"""
_seeds = itertools.count()


def new_url(kind):
    if kind == "image":
        return data_url(encode_image(picture(320, 256, next(_seeds))))
    return data_url(mp4_clip(64, 64, 4, 2, next(_seeds)), "video/mp4")


def reranker():
    model = edited_checkpoint(FAMILY, weights=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = RERANKER
    tokenizer.save_pretrained(model)
    return model


def paths_of(routes):
    for route in routes:
        if hasattr(route, "path"):
            yield route.path
        else:  # a router that the app includes
            yield from paths_of(route.original_router.routes)


def sglangs_routes():
    parts.prepare_imports()
    from sglang.srt.entrypoints.http_server import app

    return set(paths_of(app.routes))


@pytest.mark.also_on("older_sglang_rarely")
class TestRouteContract(ServerTestCase):
    def serve(self, model, *flags):
        self.model = str(model)
        self.server = self.enterContext(ForkedServer(model, "on,strict", flags, QUICK_BOOT))
        self.assertTrue(self.server.get("/health_generate").ok)

    def named(self, body):
        return {"model": self.model, **body}

    def outcome(self, path, body, name):
        """Returns "yes" if the tower ran for the request, "400" if it was refused by `name`, or "cached"."""
        reply, passes = passes_during(self.server, lambda: self.server.post(path, self.named(body)))
        if reply.ok:
            return "yes" if sum(passes) > 0 else "cached"
        self.assertEqual(reply.status_code, 400, reply.text[:500])
        self.assertIn(name, reply.text)
        return "400"

    def row_of(self, path, make_body):
        """Returns the outcome for an image, a video, an option, a salt and the media details."""
        body = make_body("image", new_url("image"))
        image = self.outcome(path, body, "image")
        video = self.outcome(path, make_body("video", new_url("video")), "video")
        if image == "400":
            return [image, video, "-", "-", "-"]
        self.assertEqual(self.outcome(path, body, "image"), "cached")
        option = self.outcome(path, body | OPTION, "mm_processor_kwargs")
        salt = self.outcome(path, body | {"cache_salt": "a"}, "cache_salt")
        if salt == "yes":
            self.assertEqual(self.outcome(path, body | {"cache_salt": "a"}, "cache_salt"), "cached")
            self.assertEqual(self.outcome(path, body | {"cache_salt": "b"}, "cache_salt"), "yes")
        return [image, video, option, salt, self.place_of_details(path, body)]

    def place_of_details(self, path, body):
        reply = self.server.post(path, self.named(body | DETAILS))
        if reply.status_code == 400:
            self.assertIn("return_media_details", reply.text)
            return "400"
        self.assertIn('"source_width":320', reply.text)
        self.assertNotIn("media_details", self.server.post(path, self.named(body)).text)
        return "`sglext`" if "sglext" in reply.json() else "`meta_info`"

    def check_routes(self, role):
        for (server, path), make_body in BODIES.items():
            if server != role or path not in sglangs_routes():
                continue
            with self.subTest(path):
                row = self.row_of(path, make_body)
                self.assertNotIn("cached", row, "the route has ignored it")
                if not is_old_line():
                    self.assert_in_the_manual(path, role, row)

    def assert_in_the_manual(self, path, role, row):
        line = f"| `{path}` | {role} | {' | '.join(row)} |"
        self.assertTrue(line in MANUAL.read_text(), f"docs/routes.md lacks: {line}")

    def post(self, path, body):
        reply = self.server.post(path, self.named(body))
        self.assertTrue(reply.ok, reply.text)
        return reply.json()

    def test_every_route_of_sglangs_is_classified(self):
        with_a_prompt = {path for _, path in BODIES}
        others = {*route_bodies.WITHOUT_A_PROMPT.split(), *route_bodies.WITHOUT_AN_ANSWER.split()}
        self.assertEqual(sglangs_routes() - with_a_prompt - others, set())
        self.assertEqual(with_a_prompt, {*ROUTES, SAGEMAKER})
        self.assertEqual(len(re.findall(r"(?m)^\| `/", MANUAL.read_text())), len(BODIES))

    def test_a_server_that_generates(self):
        self.serve(parts.checkpoint(FAMILY), "--log-requests", "--enable-response-store")
        self.check_routes(GENERATES)

        with self.subTest("a stored turn keeps its options"):
            first = self.post("/v1/responses", route_bodies.responses("image", new_url("image")) | OPTION)
            following = {"input": "?", "max_output_tokens": 3, "previous_response_id": first["id"]}
            self.assertEqual(self.outcome("/v1/responses", following, "image"), "cached")
            smaller = {"mm_processor_kwargs": {"resized_height": 64, "resized_width": 64}}
            self.assertEqual(self.outcome("/v1/responses", following | smaller, "image"), "yes")

        with self.subTest("the log has the details of a request that does not ask for them"):
            self.post("/generate", route_bodies.generate("image", new_url("image")) | {"rid": "logged"})
            [line] = re.findall(r'{"event": "request.media_details", "rid": "logged".*', self.server.log())
            self.assertEqual([entry["tokens"] for entry in json.loads(line)["media_details"]], [80])

    def test_a_server_that_embeds(self):
        self.serve(parts.checkpoint(FAMILY), "--is-embedding")
        self.check_routes(EMBEDS)

        def vector(entry):
            return self.post("/v1/embeddings", {"input": [entry]})["data"][0]["embedding"]

        url = new_url("image")
        usual, small = vector({"image": url}), vector({"image": url, "max_pixels": 20000})
        forms = [part("image", url), {"type": "image", "url": url}, {"type": "input_image", "image_url": url}]
        for form in (*forms, {"image_url": {"url": url}}):
            self.assertLess(max(abs(ours - right) for ours, right in zip(vector(form), usual)), 0.01)
        self.assertGreater(max(abs(ours - other) for ours, other in zip(small, usual)), 0.01)
        for cause, entry in {
            "input[].images": {"images": [url]},
            "image in input": {"content": forms[:1]},
        }.items():
            self.assertEqual(self.outcome("/v1/embeddings", {"input": [entry]}, cause), "400")

        if not is_old_line():  # where SageMaker's route only chats
            body = {"input": [{"image": new_url("image")}]}
            self.assertEqual(self.outcome("/invocations", body, "image"), "yes")

        with self.subTest("a salt also parts the text before the image"):

            def prefilled_for(salt):
                body = {"text": "Private words. " * 20 + family_named(FAMILY).prompt(images=1)}
                before = prefilled(self.server)
                reply = self.post("/encode", body | {"image_data": url, "cache_salt": salt})
                return (prefilled(self.server) - before) / reply["meta_info"]["prompt_tokens"]

            first, again, other = map(prefilled_for, ("c", "c", "d"))
            self.assertEqual((first, other), (1, 1))
            self.assertLess(again, 0.1)

        with self.subTest("each row has its own options"):
            large = data_url(encode_image(picture(896, 640)))
            rows = [part("image", large), {"type": "image_url", "image_url": {"url": large, "detail": "low"}}]
            high, low, both = (
                self.post("/v1/embeddings", {"input": sent})["usage"]["prompt_tokens"]
                for sent in (rows[:1], rows[1:], rows)
            )
            self.assertLess(low, high)
            self.assertEqual(both, low + high)

    def test_a_reranker(self):
        self.serve(reranker())
        self.check_routes(RERANKS)

        with self.subTest("each document has its own options"):
            plain = part("image", new_url("image"))
            body = {"query": "a field", "documents": [[plain]], "return_documents": False}
            self.assertEqual(self.outcome("/v1/rerank", body, "image"), "yes")
            body["documents"].append([plain | {"max_pixels": 20000}])
            self.assertEqual(self.outcome("/v1/rerank", body, "image"), "yes")
        self.assertEqual(
            self.outcome("/generate", {"text": "?", "image_data": new_url("image")}, "image"), "400"
        )

    def test_the_engine(self):
        engine = ForkedServer(parts.checkpoint(FAMILY), "on,strict", (), QUICK_BOOT, prelude=ENGINE)
        self.addCleanup(engine.stop)
        log = engine.start().wait(600, ready="END").log()
        found = json.loads(re.search("FOUND (.*) END", log)[1])
        self.assertEqual([found["image"][0], found["again"], found["salt"]], [83, [83, 82], [83, 0]])
        self.assertLess(found["own option"][0], 30)
        self.assertGreater(found["video"][0], 8)
        self.assertEqual(found["option"][0], found["own option"][0])
        self.assertIsNone(found["preprocessed"])
        self.assertRegex(log, "has no media_details.*is preprocessed")
        self.assertEqual(found["details"][0]["frame_seconds"], [0, 0.5, 1, 1.5])
        self.assert_in_the_manual("Engine", GENERATES, ["yes", "yes", "yes", "yes", "`meta_info`"])
