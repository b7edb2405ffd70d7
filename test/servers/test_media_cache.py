"""Media that is sent again, on real servers: stock's answers and cached tokens, and nothing left behind."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_vl_fastpath.testing import answers, parts
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from sglang_vl_fastpath.testing.server import STOCK
from support.kept import WATCH, conversation, folders_before_and_after_a_stop, kept_bytes, shm_of, work_during
from support.servers import (
    ROUNDING,
    TWO_CORES,
    ServerTestCase,
    ask,
    booted,
    flush,
    requests_for,
    server_for,
    stock_for,
)

FAMILY = "qwen2_5_vl"


class TestOneServer(ServerTestCase):
    @classmethod
    def setUpClass(cls):
        key = uuid.uuid4().hex  # SGLang updates weights only for an administrator
        ours = server_for(FAMILY, "exact", "--admin-api-key", key, prelude=WATCH)
        ours._http.headers["Authorization"] = f"Bearer {key}"
        cls.server = cls.enterClassContext(ours)

    def setUp(self):
        self.stock = stock_for(FAMILY)
        flush(self.server)
        self.assertEqual(kept_bytes(self.server), 0)

    def test_answers_and_cached_tokens_are_stocks(self):
        stock = conversation(self.stock, FAMILY)
        self.assertEqual(conversation(self.server, FAMILY), stock)
        self.assertTrue(all(cached > 100 for _, cached in stock[3:]))
        self.assertEqual(
            work_during(self.server, lambda: conversation(self.server, FAMILY)),
            (conversation(self.stock, FAMILY), []),
        )

    def test_a_hit_that_the_prefix_cache_does_not_have(self):
        body = requests_for(FAMILY)["both"]
        ask(self.server, body)
        moved = body | {"text": "First: " + body["text"]}
        self.assertEqual(
            work_during(self.server, lambda: ask(self.server, moved)), (ask(self.stock, moved), [])
        )

    def test_another_salt_is_another_client(self):
        body = requests_for(FAMILY)["video"]
        work = [
            work_during(self.server, lambda s=salt: ask(self.server, body | {"cache_salt": s}))[1]
            for salt in "aba"
        ]
        self.assertEqual(work, [["decode", "hash"], ["decode", "hash"], []])

    def test_a_weight_update_keeps_the_pixels(self):
        body = requests_for(FAMILY)["both"]
        before = ask(self.server, body)
        update = {"model_path": str(parts.checkpoint(FAMILY)), "flush_cache": True}
        reply = self.server.post("/update_weights_from_disk", update)
        self.assertTrue(reply.json().get("success"), reply.text)
        self.assertEqual(work_during(self.server, lambda: ask(self.server, body)), (before, []))

    def test_a_flush_empties_it_off_the_event_loop(self):
        ask(self.server, requests_for(FAMILY)["image"])
        self.assertEqual(work_during(self.server, lambda: flush(self.server))[1], ["clear"] * 2)
        self.assertEqual(kept_bytes(self.server), 0)

    def test_three_samples(self):
        body = requests_for(FAMILY)["both"]
        body = body | {"sampling_params": body["sampling_params"] | {"n": 3}}
        stock = self.stock.post("/generate", body).json()
        for expected_work in (4, 0):
            ours, work = work_during(self.server, lambda: self.server.post("/generate", body).json())
            self.assertEqual((len(ours), len(work)), (3, expected_work))
            for pair in zip(ours, stock):
                self.assertLessEqual(answers.largest_difference(*map(answers.logprobs, pair)), ROUNDING)

    def test_a_session_that_sends_its_media_again(self):
        def talk(server):
            session = {"id": server.post("/open_session", {"capacity_of_str_len": 1000}).json()}
            body = requests_for(FAMILY)["image"]
            first = ask(server, body | {"rid": "first", "session_params": session})
            second = ask(server, body | {"session_params": session | {"rid": "first"}})
            server.post("/close_session", {"session_id": session["id"]})
            return first, second

        self.assertEqual(
            work_during(self.server, lambda: talk(self.server)), (talk(self.stock), ["decode", "hash"])
        )

    def test_eight_clients_cause_one_decode(self):
        body = answers.request(FAMILIES[FAMILY], [], [mp4_clip(320, 240, 60)])
        with ThreadPoolExecutor(8) as pool:
            replies, work = work_during(
                self.server, lambda: list(pool.map(ask, [self.server] * 8, [body] * 8))
            )
        self.assertEqual(work, ["decode", "hash"])
        stock = ask(self.stock, body)
        self.assertLessEqual(max(answers.largest_difference(reply, stock) for reply in replies), ROUNDING)


@pytest.mark.rare
class TestDeployments(ServerTestCase):
    def test_two_replicas(self):
        family, flag = "glm4v", "--dp-size"
        servers = (
            server_for(family, "off", flag, "2", env=TWO_CORES),
            server_for(family, "exact", flag, "2", env=TWO_CORES, prelude=WATCH),
        )
        with booted(*servers) as (stock, ours):
            self.assertEqual(conversation(ours, family), conversation(stock, family))
            self.assertEqual(
                work_during(ours, lambda: conversation(ours, family)), (conversation(stock, family), [])
            )
            self.assertEqual(folders_before_and_after_a_stop(ours), (1, 0))

    def test_dockers_64_megabytes(self):
        """The cache gives way to a feature that needs nearly all of /dev/shm."""
        kind = FAMILIES[FAMILY]
        small = [answers.request(kind, [encode_image(picture(500, 400, n))]) for n in range(8)]
        with server_for(FAMILY, "exact", command=(*shm_of(64), *STOCK)) as server:
            first = [ask(server, body) for body in small]
            self.assertTrue(12 << 20 < kept_bytes(server) <= 16 << 20, kept_bytes(server))
            large = answers.request(kind, [encode_image(picture(2156, 2156))])
            ask(server, large)
            self.assertLess(kept_bytes(server), 12 << 20)
            self.assertNotIn("falling back to inline", server.log())
            again = [ask(server, body) for body in small]
            self.assertLessEqual(max(map(answers.largest_difference, first, again)), ROUNDING)
