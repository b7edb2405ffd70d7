"""Every HTTP route passes media and its options on to the model, or refuses it by name."""

import base64

import pytest

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support.fixes import is_old_line
from support.servers import ServerTestCase, live

FAMILY = "qwen3_vl"
IMAGE = encode_image(picture(896, 640))
URL = data_url(IMAGE)
TEXT = {"type": "input_text", "text": "?"}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def from_a_tool(*output):
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    return [*user(TEXT), call, {"type": "function_call_output", "call_id": "a", "output": [TEXT, *output]}]


def image(**options):
    return {"type": "image_url", "image_url": {"url": URL, **options}}


def video(**options):
    return {
        "type": "video_url",
        "video_url": {"url": data_url(mp4_clip(96, 64, 16, 2), "video/mp4"), **options},
    }


@pytest.mark.also_on("older_sglang_rarely")
class TestRoutes(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.server = live(FAMILY, "exact,+fixes")

    def tokens(self, route, **body):
        """Of the prompt, or the text of a 400."""
        reply = self.server.post(route, {"model": str(parts.checkpoint(FAMILY)), **body})
        self.assertIn(reply.status_code, (200, 400), reply.text)
        usage = reply.json().get("usage", {}) if reply.ok else {}
        return usage.get("input_tokens") or usage.get("prompt_tokens") or reply.text

    def chat(self, *content):
        return self.tokens("/v1/chat/completions", messages=user(*content), max_tokens=1)

    def responses(self, items):
        return self.tokens("/v1/responses", input=items, max_output_tokens=3)

    def test_options_on_the_responses_route_are_as_on_the_chat_route(self):
        limit, own = {"max_pixels": 102400}, {"type": "input_image", "image_url": URL}
        pairs = [
            (own | limit, image() | limit),
            (image(**limit),) * 2,
            (own | {"detail": "low"}, image(detail="low")),
        ]
        pairs += [(video(nframes=4),) * 2, (video() | {"fps": 1},) * 2]
        for theirs, chats in pairs:
            plain = image() if chats["type"] == "image_url" else video()
            saved = self.chat(plain) - self.chat(chats)
            self.assertGreater(saved, 0)
            self.assertEqual(self.responses(user(plain)) - self.responses(user(theirs)), saved)
        shared = self.tokens("/v1/responses", input=user(own), max_output_tokens=3, mm_processor_kwargs=limit)
        self.assertEqual(shared, self.responses(user(own | limit)))
        self.assertIn("8.0 seconds long", self.responses(user(video(video_start=60))))

    def test_a_stream_is_refused_too(self):
        lost = {"type": "input_image", "file_id": "file-1"}
        self.assertIn("1 image(s)", self.tokens("/v1/responses", input=from_a_tool(lost), stream=True))
        body = {"model": str(parts.checkpoint(FAMILY)), "input": from_a_tool(video()), "stream": True}
        self.assertIn(
            "1 video(s)", self.server.post("/v1/responses", body).text
        )  # only the template shows this
        source = {"type": "file", "file_id": "file-1"}
        body = {
            "messages": user({"type": "image", "source": source}, TEXT | {"type": "text"}),
            "max_tokens": 1,
            "stream": True,
        }
        self.assertIn("1 image(s)", self.tokens("/v1/messages", **body))

    def test_two_sizes_are_no_height_and_width(self):
        small, large = (self.chat(image() | {"size": side}) for side in (256, 640))
        both = self.chat(image() | {"size": 256}, image() | {"size": 640})
        self.assertEqual(both, small + large - self.chat())

    def test_media_in_a_place_that_a_route_ignores_is_refused(self):
        turn = {"role": "user", "content": "?"}
        source = {"type": "url", "url": URL}
        refused = {
            "image in image_data": ("/v1/chat/completions", {"messages": [turn], "image_data": URL}),
            "image in messages[].images": ("/v1/chat/completions", {"messages": [turn | {"images": [URL]}]}),
            "image in system": (
                "/v1/messages",
                {"messages": [turn], "system": [{"type": "image", "source": source}]},
            ),
            "image in images": ("/generate", {"text": "?", "images": [URL]}),
            "cache_salt in instances": (
                "/vertex_generate",
                {"instances": [{"image_data": URL, "cache_salt": "a"}]},
            ),
        }
        for cause, (route, body) in refused.items():
            self.assertIn(cause, self.tokens(route, max_tokens=1, **body))

    def test_what_only_looks_like_media_is_served(self):
        call = {
            "type": "tool_use",
            "id": "a",
            "name": "run",
            "input": {"image": "nginx", "content": [image(url="a.png")]},
        }
        result = {"type": "tool_result", "tool_use_id": "a", "content": '{"images": ["a.png"]}'}
        turns = [
            *user({"type": "text", "text": "image_data"}),
            {"role": "assistant", "content": [call]},
            *user(result),
        ]
        self.assertIsInstance(self.tokens("/v1/messages", messages=turns, max_tokens=1), int)
        empty = {"messages": [{"role": "user", "content": "?", "images": []}], "image_data": None}
        self.assertIsInstance(self.tokens("/v1/chat/completions", max_tokens=1, **empty), int)

    def test_every_detail_but_low_changes_nothing(self):
        for detail in ("auto", "high", "original"):
            self.assertEqual(self.chat(image(detail=detail)), self.chat(image()))
            own = {"type": "input_image", "image_url": URL, "detail": detail}
            self.assertEqual(self.responses(user(own)), self.responses(user(image())))

    def test_low_detail_wherever_it_is_written(self):
        low, high = self.chat(image(detail="low")), self.chat(image())

        def under_low(part):
            body = {"messages": user(part), "max_tokens": 1, "images_config": {"detail": "low"}}
            return self.tokens("/v1/chat/completions", **body)

        self.assertLess(low, high)
        self.assertEqual(self.chat(image() | {"detail": "low"}), low)
        self.assertEqual(
            [under_low(image() | {"min_pixels": 3136}), under_low(image(detail="auto"))], [low] * 2
        )
        for part in (image(detail="high"), image(detail="original"), image() | {"detail": "high"}):
            self.assertEqual(under_low(part), high)

    def test_base64_with_line_breaks(self):
        wrapped = f"data:image/jpeg;base64,{base64.encodebytes(IMAGE).decode()}"
        self.assertEqual(self.chat(image(url=wrapped)), self.chat(image()))

    def test_the_responses_route_drops_nothing(self):
        as_a_file = {"type": "input_file", "filename": "a.jpg", "file_data": URL}
        self.assertEqual(self.responses(user(as_a_file)), self.responses(user(image())))
        if is_old_line():  # which passes nothing but text from a tool
            self.assertIn("1 image(s)", self.responses(from_a_tool(as_a_file)))
        else:
            self.assertEqual(self.responses(from_a_tool(as_a_file)), self.responses(from_a_tool(image())))
            self.assertGreater(self.responses(from_a_tool(image())), 500)
        dropped = {
            "1 video(s)": from_a_tool(video()),
            "1 file(s)": from_a_tool(
                {"type": "input_file", "file_data": data_url(b"%PDF", "application/pdf")}
            ),
            "1 image(s)": from_a_tool({"type": "input_image", "file_id": "file-1"}),
        }
        for cause, items in dropped.items():
            self.assertIn(cause, self.responses(items))

    def test_nor_do_anthropics_and_ollamas(self):
        def messages(source, **options):
            return self.tokens(
                "/v1/messages",
                messages=user({"type": "image", "source": source, **options}, TEXT | {"type": "text"}),
                max_tokens=1,
            )

        content = base64.b64encode(IMAGE).decode()
        self.assertGreater(messages({"type": "base64", "media_type": "image/jpeg", "data": content}), 500)
        self.assertLess(messages({"type": "url", "url": URL}, max_pixels=102400), 200)
        self.assertIn("1 image(s)", messages({"type": "file", "file_id": "file-1"}))
        plain = {"stream": False, "options": {"num_predict": 1}}
        turn = {"role": "user", "content": "?"}
        self.assertIn(
            "leave out the image in",
            self.tokens("/api/chat", messages=[turn | {"images": [content]}], **plain),
        )
        self.assertIn(
            "leave out the image in", self.tokens("/api/generate", prompt="?", images=[content], **plain)
        )
        self.assertIn('"done":true', self.tokens("/api/chat", messages=[turn], **plain))
