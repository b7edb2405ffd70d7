"""One tower pass for each item, on real servers. The oracle is stock with a cache that holds everything."""

import functools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.testing import answers, parts
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support.servers import (
    NO_CACHE,
    ROUNDING,
    TWO_CORES,
    ServerTestCase,
    ask,
    booted,
    passes_during,
    requests_for,
    server_for,
)

FAMILY = "qwen3_vl"
HUGE_CACHE = TWO_CORES | {"SGLANG_VLM_CACHE_SIZE_MB": "1000", "FASTPATH_PROBE_CACHE_SCALE": "1"}
# Prints how many embeddings the scheduler holds after each change, and waits while a file exists.
WATCH = """
import os, time
from sglang.srt.managers import mm_utils
from sglang.srt.managers.scheduler import Scheduler

seen, embed, state = {{}}, mm_utils.embed_mm_inputs, Scheduler.get_internal_state

def watched(**arguments):
    result = embed(**arguments)
    for item in (item for inputs in arguments["mm_inputs_list"] for item in inputs.mm_items):
        seen[id(item)] = item  # keeps it alive, as a session would
    time.sleep(0.3 * os.path.exists({slow!r}))
    return result

def report(*args):
    held = [vars(item).get("fastpath_carried_rows", {{}}) for item in seen.values()]
    print("HELD", sum(any(rows.values()) for rows in held), flush=True)
    return state(*args)

mm_utils.embed_mm_inputs, Scheduler.get_internal_state = watched, report
"""
HALF_PATCHED = """
from sglang.srt.managers import scheduler
build = scheduler.Scheduler.__init__

def on_rank_0_alone(*args, **kwargs):
    from sglang.srt.runtime_context import get_parallel
    if get_parallel().tp_rank == 0:
        import sglang_vl_fastpath
        sglang_vl_fastpath.apply("exact")
    build(*args, **kwargs)

scheduler.Scheduler.__init__ = on_rank_0_alone
"""


@functools.cache
def long_video(seed=0):
    return answers.request(FAMILIES[FAMILY], [], [mp4_clip(320, 240, 24, fps=2, seed=seed)])


def items_in(bodies):
    return sum(len(body["image_data"] or ()) + len(body["video_data"] or ()) for body in bodies)


def ask_afresh(server, bodies):
    replies = []
    for body in bodies:
        server.post("/flush_cache?timeout=60").raise_for_status()
        replies.append(ask(server, body))
    return replies


@pytest.mark.rare
class TestDeployments(ServerTestCase):
    @parameterized.expand(
        [
            ("tensor_parallel", FAMILY, 2, "--tp-size", "2"),
            ("data_parallel_encoder", FAMILY, 2, "--tp-size", "2", "--mm-enable-dp-encoder"),
            ("pipeline_parallel", "qwen2_5_vl", 1, "--pp-size", "2"),  # deepstack needs more layers than two
        ]
    )
    def test_one_pass(self, _, family, ranks, *flags):
        bodies = [long_video(), requests_for(family)["five images"]]
        servers = (
            server_for(family, "off", *flags, env=HUGE_CACHE),
            server_for(family, "exact", *flags, env=NO_CACHE),
        )
        with booted(*servers) as (stock, ours):
            replies, passes = passes_during(ours, lambda: ask_afresh(ours, bodies))
            self.assertEqual((replies, passes), (ask_afresh(stock, bodies), [items_in(bodies)] * ranks))

    def test_a_half_patched_pair_of_ranks_does_not_hang(self):
        with server_for(FAMILY, None, "--tp-size", "2", env=NO_CACHE, prelude=HALF_PATCHED) as server:
            _, passes = passes_during(server, lambda: ask(server, long_video()))
            self.assertTrue(passes[0] == passes[1] > 1, passes)
            self.assertEqual(len(server.patches("using")), 1)
            self.assertIn("add +encode_once to the setting", server.log())


class TestLifetime(ServerTestCase):
    @classmethod
    def setUpClass(cls):
        cls.slow = parts.scratch() / "slow"
        watch = WATCH.format(slow=str(cls.slow))
        key = uuid.uuid4().hex  # SGLang pauses only for an administrator
        ours = server_for(FAMILY, "exact", "--admin-api-key", key, env=NO_CACHE, prelude=watch)
        ours._http.headers["Authorization"] = f"Bearer {key}"
        servers = server_for(FAMILY, "off", env=HUGE_CACHE), ours
        cls.stock, cls.server = cls.enterClassContext(booted(*servers))

    def setUp(self):
        for server in (self.stock, self.server):
            server.post("/flush_cache?timeout=60").raise_for_status()
        self.pool = self.enterContext(ThreadPoolExecutor(32))
        self.addCleanup(self.slow.unlink, missing_ok=True)

    def held(self):
        self.server.get("/server_info").raise_for_status()
        return int(self.server.log().rpartition("HELD ")[2].split()[0])

    def until_held(self, count):
        deadline = time.monotonic() + 20
        while self.held() != count:
            self.assertLess(time.monotonic(), deadline, self.server.error(f"it never held {count}"))

    def start_slowly(self, body):
        self.slow.touch()
        reply = self.pool.submit(self.server.post, "/generate", body)
        self.until_held(1)
        return reply

    def test_many_clients_at_once(self):
        bodies = [
            answers.request(FAMILIES[FAMILY], [encode_image(picture(352, 320, seed))]) for seed in range(32)
        ]
        replies, passes = passes_during(
            self.server, lambda: list(self.pool.map(functools.partial(ask, self.server), bodies))
        )
        self.assertEqual((passes, self.held()), ([32], 0))
        for reply, body in zip(replies, bodies):  # the two servers batch differently, so not bit for bit
            self.assertLessEqual(answers.largest_difference(reply, ask(self.stock, body)), ROUNDING)

    @parameterized.expand([("plain", False), ("in_a_session", True)])
    def test_an_abort_frees_it(self, name, in_a_session):
        body = long_video() | {"rid": name}
        if in_a_session:
            body["session_params"] = {
                "id": self.server.post("/open_session", {"capacity_of_str_len": 1000}).json()
            }
            self.addCleanup(self.server.post, "/close_session", {"session_id": body["session_params"]["id"]})
        reply = self.start_slowly(body)
        self.server.post("/abort_request", {"rid": name}).raise_for_status()
        self.assertRegex(reply.result().text, "(?i)abort")
        self.until_held(0)

    def test_a_retracted_request_frees_it_and_is_encoded_again(self):
        ask(
            self.server,
            long_video() | {"text": "Its features come from the media cache: " + long_video()["text"]},
        )

        def retract():
            reply = self.start_slowly(long_video())
            self.server.post("/pause_generation", {"mode": "retract"}).raise_for_status()
            self.until_held(0)
            self.slow.unlink()
            self.server.post("/continue_generation", {}).raise_for_status()
            return answers.logprobs(reply.result().json())

        self.assertEqual(passes_during(self.server, retract), (ask(self.stock, long_video()), [2]))

    def test_two_turns_of_a_session(self):
        """SGLang prefills the second turn from its start, so that request has six items."""

        def talk(server):
            session = {"id": server.post("/open_session", {"capacity_of_str_len": 1000}).json()}
            first = ask(server, long_video() | {"rid": "first", "session_params": session})
            image = requests_for(FAMILY)["five images"] | {"session_params": session | {"rid": "first"}}
            second = ask(server, image)
            server.post("/close_session", {"session_id": session["id"]})
            return first, second

        self.assertEqual(passes_during(self.server, lambda: talk(self.server)), (talk(self.stock), [1 + 6]))
        self.assertEqual(self.held(), 0)
