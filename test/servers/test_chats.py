"""A chat pays only for what is new. The oracle is the same request after a flush."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.commands.bench import client, workloads
from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support.chats import ORDERS, send, turn
from support.servers import NO_CACHE, ROUNDING, ServerTestCase, flush, passes_during, server_for, users_of

BEFORE_AN_ITEM = 16  # tokens at most: its mark, and its first time


def agents(first_seed):
    """Three in turn, each of which keeps its last three screenshots."""
    shots = [data_url(encode_image(picture(280, 280, first_seed + n))) for n in range(18)]
    windows = [range(max(end - 3, 0), end) for end in range(1, 7)]
    return [
        workloads.chat("?", *(shots[6 * agent + n] for n in some)) for some in windows for agent in range(3)
    ]


class TestChats(ServerTestCase):
    def test_qwen2_5_vl(self):
        self.check("qwen2_5_vl")

    @parameterized.expand([("qwen3_vl",), ("glm4v",), ("qwen2_vl",), ("qwen3_vl", "--tp-size", "2")])
    @pytest.mark.rare
    def test_the_other_families_and_two_ranks(self, family, *flags):
        self.check(family, *flags)

    def check(self, family, *flags):
        with server_for(family, "on,strict", *flags, env=NO_CACHE) as server:
            ranks = 2 if flags else 1
            for step in (
                self.check_agents,
                self.check_reuse,
                self.check_strangers,
                self.check_samples_and_a_session,
            ):
                with self.subTest(step.__name__):
                    step(server, family, ranks)
            self.assertEqual(
                (users_of(server, "chat_prefix"), users_of(server, "embedding_cache")), (1, ranks)
            )

    def assert_as_afresh(self, server, body, found):
        flush(server)
        expected, _, cached = send(server, body)
        self.assertEqual(cached, 0)
        self.assertLessEqual(answers.largest_difference(found, expected), ROUNDING)

    def check_agents(self, server, family, ranks):
        for seed in (0, 100):  # on a fresh server, and on one that has seen media return
            _, passes = passes_during(
                server, lambda s=seed: [client.logprobs(server, one) for one in agents(s)]
            )
            self.assertEqual(passes, [18] * ranks)

    def check_reuse(self, server, family, ranks):
        for order in ORDERS:
            flush(server)
            turns = [send(server, turn(family, order[:end])) for end in range(1, len(order) + 1)]
            self.assertEqual(
                [cached for _, _, cached in turns[1:]], [size for _, size, _ in turns[:-1]], order
            )
            self.assert_as_afresh(server, turn(family, order), turns[-1][0])

    def check_strangers(self, server, family, ranks):
        strangers = [turn(family, "Ca"), turn(family, "Aa", fps=1), turn(family, "aA"), turn(family, "BA")]
        for body in [*strangers, turn(family, "Aa", cache_salt="other")]:
            flush(server)
            send(server, turn(family, "Aa"))
            send(server, turn(family, "AB"))
            found, _, cached = send(server, body)
            self.assertLessEqual(cached, BEFORE_AN_ITEM)
            self.assert_as_afresh(server, body, found)

    def check_samples_and_a_session(self, server, family, ranks):
        flush(server)
        _, size, _ = send(server, turn(family, "A"))
        body = turn(family, "Aa")
        replies = server.post(
            "/generate", body | {"sampling_params": body["sampling_params"] | {"n": 3}}
        ).json()
        self.assertEqual([one["meta_info"]["cached_tokens"] >= size for one in replies], [True] * 3)
        self.assert_as_afresh(server, body, answers.logprobs(replies[-1]))

        def talk(second):
            session = {"id": server.post("/open_session", {"capacity_of_str_len": 1000}).json()}
            send(server, turn(family, "A", rid=session["id"], session_params=session))
            found = send(server, turn(family, second, session_params=session | {"rid": session["id"]}))[0]
            server.post("/close_session", {"session_id": session["id"]})
            return found

        _, after_another = talk("Ba"), talk("Ca")
        flush(server)
        self.assertLessEqual(answers.largest_difference(after_another, talk("Ca")), ROUNDING)

    @parameterized.expand([("with SGLang's cache", "1000"), ("without it", "0")])
    @pytest.mark.rare
    def test_four_questions_at_once_on_a_new_video(self, _, megabytes):
        family, env = "qwen3_vl", {"SGLANG_VLM_CACHE_SIZE_MB": megabytes}
        body = answers.request(FAMILIES[family], [], [mp4_clip(320, 240, 12, fps=2)])
        bodies = [body | {"text": body["text"] + question} for question in "abcd"]
        with server_for(family, "on", env=env) as server, ThreadPoolExecutor(4) as pool:
            _, [passes] = passes_during(server, lambda: list(pool.map(send, [server] * 4, bodies)))
        self.assertAlmostEqual(passes, 1, 4)
