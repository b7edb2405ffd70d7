"""Bad input and the fixes on a real server, by every route that takes media."""

import random
from itertools import product

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support.faults import clip_that_changes_resolution
from support.servers import ServerTestCase, ask, live, server_for

FAMILY = FAMILIES["qwen3_vl"]
IMAGE = encode_image(picture(640, 480))
PIECES = [
    FAMILY.image_mark,
    FAMILY.video_mark,
    "<|image_pad|>",
    "<|video_pad|>",
    "<|vision_start|>",
    "<image>",
]


def chat(text, kind, url, **fields):
    content = [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}, {"type": "text", "text": text}]
    return {"model": "default", "messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def tokens(server, body):
    reply = server.post("/v1/chat/completions", body)
    return reply.json()["usage"]["prompt_tokens"] if reply.ok else reply.status_code


def by_route(text, image):
    one_token = {"sampling_params": {"max_new_tokens": 1}}
    routes = {
        "/generate": {"text": text, "image_data": [image], **one_token},
        "/vertex_generate": {"instances": [{"text": text, "image_data": image}], "parameters": one_token},
        "/encode": {"text": text, "image_data": [image]},
    }
    own_text = text.replace(FAMILY.image_mark, "", 1)  # the template adds one
    return routes | {"/v1/chat/completions": chat(own_text, "image", image)}


class TestBadInput(ServerTestCase):
    def test_every_route(self):
        fixed = live(FAMILY.name, "exact,+fixes")
        with server_for(FAMILY.name, "exact") as plain:
            good = answers.request(FAMILY, [IMAGE])
            expected = ask(plain, good)
            self.check_reports(plain)
            self.check_fixes(plain, fixed)
            self.check_options_of_parts(plain, fixed)
            for server in (plain, fixed):
                self.check_random_requests(server)
                server.post("/flush_cache?timeout=60").raise_for_status()
                self.assertEqual(ask(server, good), expected)

    def assert_refused(self, reply, cause):
        self.assertEqual(reply.status_code, 400, reply.text)
        self.assertRegex(reply.text, cause)

    def check_reports(self, server):
        for route, body in by_route(FAMILY.prompt(1) + "<|image_pad|>", data_url(IMAGE)).items():
            with self.subTest(route):
                self.assert_refused(server.post(route, body, 60), "placeholder|image_pad")
        as_lists = {
            "format": "processor_output",
            "pixel_values": [[0.0] * 1536] * 4,
            "image_grid_thw": [[1, 2, 2]],
        }
        for route in ("/vertex_generate", "/encode"):
            with self.subTest(route):
                self.assert_refused(
                    server.post(route, by_route(FAMILY.prompt(1), as_lists)[route], 60), "tensor"
                )
        body = answers.request(FAMILY, [], [clip_that_changes_resolution()])
        self.assert_refused(server.post("/generate", body, 60), "cannot be decoded")

    def check_fixes(self, plain, fixed):
        clip = data_url(mp4_clip(96, 64, 40, fps=10), "video/mp4")
        tagged = chat("<image>", "video", clip)
        self.assertEqual(tokens(plain, tagged), 400)
        self.assertEqual(tokens(fixed, tagged), tokens(fixed, chat("<imagX>", "video", clip)))

        whole = tokens(fixed, chat("?", "image", data_url(IMAGE)))
        small = chat("?", "image", data_url(IMAGE), mm_processor_kwargs={"max_pixels": 100000})
        self.assertEqual(whole - tokens(fixed, small), (30 * 40 - 16 * 22) // 4)
        slow = chat("?", "video", clip)
        slow["messages"][0]["content"][0]["video_url"]["fps"] = 1
        self.assertLess(tokens(fixed, slow), 0.6 * tokens(fixed, chat("?", "video", clip)))

        several = answers.request(FAMILY, [IMAGE]) | {"images_config": {"max_pixels": 100000}}
        several["sampling_params"]["n"] = 2
        sizes = [one["meta_info"]["prompt_tokens"] for one in fixed.post("/generate", several).json()]
        self.assertEqual(sizes, [len(FAMILY.prompt()) + 2 + 16 * 22 // 4] * 2)

    def check_options_of_parts(self, plain, fixed):
        def with_options(body, place, options):
            part = body["messages"][0]["content"][0]
            (part if place == "beside" else part[part["type"]]).update(options)
            return body

        urls = {"image": data_url(IMAGE), "video": data_url(mp4_clip(320, 240, 40, fps=10), "video/mp4")}
        asked = [("image", {"max_pixels": 100000}), ("video", {"fps": 1}), ("video", {"nframes": 2})]
        for (kind, options), place in product(asked, ("beside", "inside")):
            with self.subTest((options, place)):
                body = with_options(chat("?", kind, urls[kind]), place, options)
                expected = tokens(fixed, chat("?", kind, urls[kind], mm_processor_kwargs=options))
                self.assertEqual(tokens(fixed, body), expected)
                self.assertLess(expected, tokens(plain, body))

        # One image twice, of which the second has a limit, in a request for two samples
        twice = chat("?", "image", urls["image"], n=2)
        content = twice["messages"][0]["content"]
        content.insert(1, content[0] | {"max_pixels": 100000})
        self.assertEqual(tokens(plain, twice) - tokens(fixed, twice), (30 * 40 - 16 * 22) // 4)
        refused = with_options(chat("?", "video", urls["video"]), "beside", {"video_start": 9})
        self.assert_refused(fixed.post("/v1/chat/completions", refused), "video_start.* 4.0 seconds long")

    def check_random_requests(self, server):
        rng, small = random.Random(0), encode_image(picture(64, 64))
        for _ in range(30):
            text = "Look" + "".join(rng.choices(PIECES, k=rng.randint(0, 3)))
            routes = by_route(text, rng.choice([data_url(small)] * 3 + [data_url(small[:700]), "nonsense"]))
            route = rng.choice(["/generate", "/vertex_generate", "/v1/chat/completions"])
            self.assertIn(server.post(route, routes[route], 60).status_code, (200, 400), (route, text))
