"""Real servers on generated checkpoints, stock against patched."""

import contextlib
import time

import pytest
import requests
from parameterized import parameterized
from PIL import ImageOps

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, join_clips, mp4_clip, picture
from support.servers import (
    ROUNDING,
    ServerTestCase,
    ask,
    ask_all,
    flush,
    requests_for,
    retire,
    right_answers_for,
    server_for,
    stock_answers_for,
    stock_for,
)

MAIN_FAMILIES = ("qwen2_5_vl", "qwen3_vl", "glm4v")


@pytest.mark.also_on("older_sglang", case="qwen2_5_vl")  # the one family whose attention differs
class TestServers(ServerTestCase):
    @parameterized.expand(FAMILIES)
    def test_family(self, family):
        self.addCleanup(retire, family)
        expected = stock_answers_for(family)
        with server_for(family, "on,-fixes") as server:  # `test_makers.py` has the fixes
            self.assert_agree(ask_all(server, family), expected, "on")
            self.assert_used(server, family, "on")
        mirrored = encode_image(ImageOps.mirror(picture(320, 240, seed=1)))
        moved = ask(stock_for(family), answers.request(FAMILIES[family], [mirrored]))
        self.assertGreater(answers.largest_difference(moved, expected["image"]), ROUNDING)
        if family in MAIN_FAMILIES:
            self.check_exact(family)

    @parameterized.expand([family for family in FAMILIES if family not in MAIN_FAMILIES])
    @pytest.mark.rare
    def test_exact_on_their_siblings(self, family):
        self.addCleanup(retire, family)
        self.check_exact(family)

    @pytest.mark.rare
    def test_the_gpu_patches_let_a_strict_server_start_on_a_cpu(self):
        with server_for(family := "qwen3_vl", "on,+triton,+tower_graph,strict") as server:
            self.assert_agree(ask_all(server, family), right_answers_for(family), server.setting)
            self.assertEqual(server.log().count("the tower is not on a GPU"), 1)
            self.assertIn("qwen3_vl_norm", set().union(*server.patches("using").values()))
            self.assertNotRegex(server.log(), "patched .*tower_graph.*the scheduler")

    def check_exact(self, family):
        expected = stock_answers_for(family)
        with server_for(family, "exact", "--mm-processor-worker-num", "1") as server:  # as on CUDA
            self.assert_agree(ask_all(server, family), expected, "exact")
            self.assert_used(server, family, "exact")
            self.check_bad_requests(stock_for(family), server, family)
            self.check_a_disconnect(server, family)
            flush(server)
            self.assertEqual(ask_all(server, family), expected)

    def check_bad_requests(self, stock, patched, family):
        kind = FAMILIES[family]
        image, clip = encode_image(picture(99, 77)), mp4_clip(64, 48, 30)
        for media in ([[image[:600]], []], [[b""], []], [[], [clip[:900]]], [[], [b""]]):
            replies = [server.post("/generate", answers.request(kind, *media)) for server in (stock, patched)]
            self.assertFalse(replies[0].ok)
            self.assertEqual(replies[1].status_code, 400)

        huge = {"format": "processor_output", "image_grid_thw": [[1, 60000, 60000]], "pixel_values": [[0.0]]}
        memory = patched.processes()[0].memory_info().rss
        reply = patched.post("/generate", {"input_ids": [1, 2, 3], "image_data": [huge]}, timeout=60)
        self.assertEqual(reply.status_code, 400)
        # From 1.0 on HTTP takes no preprocessed input; `test_ways_to_start.py` sends it to an Engine.
        self.assertRegex(reply.text, "the limit is|unknown field `format`")
        self.assertLess(patched.processes()[0].memory_info().rss - memory, 64 << 20)

        if family == "qwen2_5_vl":  # stock never answers this one
            stray = requests_for(family)["image"] | {"text": kind.prompt(1) + "<|image_pad|>"}
            self.assertEqual(patched.post("/generate", stray, timeout=60).status_code, 400)

    def check_a_disconnect(self, server, family):
        body = answers.request(FAMILIES[family], [], [join_clips(*[mp4_clip(1280, 720, 60)] * 60)])
        with contextlib.suppress(requests.Timeout):
            server.post("/generate", body, timeout=0.5)
        deadline = time.monotonic() + 60
        while "client disconnected while its video" not in server.log():
            self.assertLess(time.monotonic(), deadline, server.error("the video was not cancelled"))
            time.sleep(0.1)
