"""Early prefill on real servers. The oracle is the same server, with a request that gets none."""

import importlib.metadata
import re
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from parameterized import parameterized
from prometheus_client.parser import text_string_to_metric_families

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.server import IMPORT_FIRST
from support.early import HOLDING, STALLING, body, flag, long_clip, pages, wait_until
from support.servers import (
    NO_CACHE,
    OVERLAP,
    ServerTestCase,
    ask,
    flush,
    passes_during,
    prefilled,
    server_for,
    settled_log,
    with_a_silent_tower,
)

# Prints the image patches of each call of the tower.
PATCHES = """
from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel

def note(module, args):
    if isinstance(module, Qwen3VLMoeVisionModel):
        os.write(2, f"RANK {os.getpid()} ENCODES {len(args[0])}\\n".encode())

import torch
torch.nn.modules.module.register_module_forward_pre_hook(note)
"""
ABORT_BEFORE_SENDING = """
from sglang.srt.managers.tokenizer_manager import TokenizerManager

async def aborting(self, tokenized, send=TokenizerManager._send_one_request):
    if "early" in tokenized.rid:
        self.abort_request(abort_all=True)
    return await send(self, tokenized)

TokenizerManager._send_one_request = aborting
"""


def counters(server):
    """SGLang's counts of requests and tokens."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    counted = re.compile(r"sglang:.*(_count|requests_total|tokens_total)$")
    return {(s.name, *sorted(s.labels.items())): s.value for s in samples if counted.match(s.name)}


def calls(server, series):
    found = re.search(rf'{series}_calls_total{{patch="early_prefill"}} (.*)', server.get("/metrics").text)
    return float(found[1]) if found else 0


class EarlyPrefillTestCase(ServerTestCase):
    family = "qwen3_vl"

    @classmethod
    def serve(cls, *flags, family=None, prelude=""):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        key = uuid.uuid4().hex  # SGLang pauses only for an administrator
        flags = ("--chunked-prefill-size", "8192", "--dtype", "float32", "--enable-metrics", *flags)
        prelude = (HOLDING + STALLING).format(folder=cls.folder) + prelude
        server = server_for(
            family or cls.family, "on", *flags, "--admin-api-key", key, env=NO_CACHE, prelude=prelude
        )
        server._http.headers["Authorization"] = f"Bearer {key}"
        return server

    def plain_answer(self, server, request):
        before = calls(server, "fast")
        answer = ask(server, request | {"session_id": "plain"})
        self.assertEqual(calls(server, "fast"), before)
        flush(server)
        return answer

    def assert_same_answer(self, ours, plain):
        self.assertLess(answers.largest_difference(ours, plain), 1e-4)

    def start_held(self, server, request, **options):
        """Sends the request, and returns once most of its tokens are prefilled. The caller holds it."""
        before = prefilled(server)
        pool = self.enterContext(ThreadPoolExecutor(1))
        reply = pool.submit(server.post, "/generate", request, **options)
        wait_until(lambda: prefilled(server) - before > 1500, server)
        return reply

    def check_a_held_clip(self, server, family, ranks=1, page=1):
        request = body(family, videos=[long_clip()])
        plain = self.plain_answer(server, request)

        def held():
            with flag(self.folder, "HOLD"):
                reply = self.start_held(server, request)
                self.assertFalse(reply.done())
            return reply.result().json()

        before = prefilled(server)
        reply, passes = passes_during(server, held)
        self.assert_same_answer(answers.logprobs(reply), plain)
        self.assertEqual(reply["meta_info"]["cached_tokens"], 0)
        self.assertAlmostEqual(
            prefilled(server) - before, reply["meta_info"]["prompt_tokens"], delta=3 * (page - 1)
        )
        if page == 1:
            self.assertEqual([round(one, 4) for one in passes], [1] * ranks)


@pytest.mark.also_on("older_sglang_rarely")
class TestEarlyPrefill(EarlyPrefillTestCase):
    @classmethod
    def setUpClass(cls):
        flags = ("--log-requests", "--log-requests-level", "0", "--context-length", "4096")
        cls.server = cls.enterClassContext(cls.serve(*flags))
        cls.request = body(cls.family, videos=[long_clip()])

    def setUp(self):
        flush(self.server)

    def test_the_start_is_prefilled_before_the_end_is_decoded(self):
        self.check_a_held_clip(self.server, self.family)

    def test_pages_and_a_list_of_frames(self):
        frames = body(self.family, pages(16))["image_data"]
        listed = self.request | {"video_data": [frames], "mm_processor_kwargs": {"max_pixels": 300_000}}
        for request in (body(self.family, pages()), listed):
            plain = self.plain_answer(self.server, request)
            before = prefilled(self.server), calls(self.server, "fast")
            reply = self.server.post("/generate", request).json()
            self.assert_same_answer(answers.logprobs(reply), plain)
            after = prefilled(self.server), calls(self.server, "fast")
            self.assertEqual(after, (before[0] + reply["meta_info"]["prompt_tokens"], before[1] + 1))

    def test_clients_and_operators_see_one_request(self):
        def seen(**fields):
            flush(self.server)
            opening = "A long opening that is cached. " * 4
            self.server.post("/generate", self.request | {"text": opening + "Hello", "video_data": None})
            before, start = counters(self.server), len(self.server.log())
            request = self.request | {"text": opening + self.request["text"]} | fields
            info = self.server.post("/generate", request).json()["meta_info"]
            growth = {key: value - before.get(key, 0) for key, value in counters(self.server).items()}
            # These count the scheduler's steps, as they do the chunks of a long prompt.
            of_requests = {key: value for key, value in growth.items() if value and "forward" not in str(key)}
            lines = re.findall(r"(Receive|Finish): obj", self.server.log()[start:])
            return (
                info["prompt_tokens"],
                info["cached_tokens"],
                info.get("cached_tokens_details"),
                of_requests,
                lines,
            )

        before = calls(self.server, "fast")
        early = seen()
        self.assertEqual(calls(self.server, "fast"), before + 1)
        self.assertGreater(early[1], 100)
        self.assertEqual(early, seen(logprob_start_len=early[0] - 1))

    def test_an_eviction_in_between(self):
        plain = self.plain_answer(self.server, self.request)
        with flag(self.folder, "HOLD"):
            reply = self.start_held(self.server, self.request)
            flush(self.server)
        self.assert_same_answer(answers.logprobs(reply.result().json()), plain)
        self.assertEqual(reply.result().json()["meta_info"]["cached_tokens"], 0)

    @parameterized.expand(["abort", "disconnect", "error"])
    def test_an_end_halfway_leaves_nothing_running(self, end):
        before, rid = prefilled(self.server), uuid.uuid4().hex
        # SGLang 0.5 forgets an abort that comes before the request has reached the scheduler.
        goes_on = end == "abort" and importlib.metadata.version("sglang").startswith("0.")
        with flag(self.folder, "FAIL" if end == "error" else "UNUSED"):
            with flag(self.folder, "HOLD"):
                timeout = 4 if end == "disconnect" else 60
                reply = self.start_held(self.server, self.request | {"rid": rid}, timeout=timeout)
                if end == "abort":
                    self.server.post("/abort_request", {"rid": rid}).raise_for_status()
                if end == "disconnect":
                    self.assertRaises(requests.Timeout, reply.result)
                    wait_until(lambda: "client disconnected" in self.server.log(), self.server)
            if goes_on:
                reply.result().raise_for_status()
            elif end != "disconnect":
                self.assertRegex(reply.result().text, "(?i)abort" if end == "abort" else "damaged")
        flush(self.server)  # this waits for the scheduler to be idle
        self.assertLess(prefilled(self.server) - before, 2600 if goes_on else 2000)
        self.check_a_held_clip(self.server, self.family)  # a request that was left behind would stop this

    def test_a_prompt_that_is_too_long_is_refused_before_it_is_decoded(self):
        request = body(self.family, videos=[long_clip(), long_clip(1)])
        with flag(self.folder, "HOLD"):
            reply = self.server.post("/generate", request, timeout=30)
        self.assertEqual(reply.status_code, 400)
        self.assertRegex(reply.text, "longer than|too long|exceeds")

    def test_it_steps_aside_and_counts_that(self):
        sampling = self.request["sampling_params"] | {"n": 2}
        short = body(self.family, pages(2))
        for request in (short, self.request | {"sampling_params": sampling}):
            before = calls(self.server, "fast"), calls(self.server, "stock")
            self.server.post("/generate", request).raise_for_status()
            self.assertEqual(
                (calls(self.server, "fast"), calls(self.server, "stock")), (before[0], before[1] + 1)
            )

    def test_it_keeps_nobody_waiting(self):
        """While another request waits for its first token, the scheduler gets no early request."""
        other = body(self.family, videos=[long_clip(1)], session_id="other")
        with ThreadPoolExecutor(1) as pool, flag(self.folder, "HOLD"):
            start = len(settled_log(self.server))
            waiting = pool.submit(self.server.post, "/generate", other)
            wait_until(lambda: "Receive: obj" in self.server.log()[start:], self.server)
            ask(self.server, body(self.family, pages()))
            self.assertEqual(settled_log(self.server)[start:].count("Prefill batch"), 1)
        waiting.result().raise_for_status()

    @parameterized.expand([("alone", 0, "fast"), ("with_a_queue", 1, "stock")])
    def test_a_slow_early_request_is_given_up_only_if_others_wait(self, _, others, series):
        before, start = calls(self.server, series), len(self.server.log())
        with ThreadPoolExecutor(2) as pool, flag(self.folder, "STALL"):
            replies = [pool.submit(self.server.post, "/generate", body(self.family, pages()))]
            wait_until(lambda: "The tower stalls" in self.server.log()[start:], self.server)
            replies += [pool.submit(self.server.post, "/generate", body(self.family)) for _ in range(others)]
            time.sleep(2.5)  # its patience is one second
            if others:
                wait_until(lambda: calls(self.server, series) > before, self.server)
        for reply in replies:
            reply.result().raise_for_status()
        self.assertEqual(calls(self.server, series), before + 1)
        if not others:
            self.assertEqual(replies[0].result().json()["meta_info"]["cached_tokens"], 0)


@pytest.mark.rare
class TestOtherServers(EarlyPrefillTestCase):
    @parameterized.expand(["qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "glm4v"])
    def test_family(self, family):
        with self.serve(family=family) as server:
            self.check_a_held_clip(server, family)

    def test_the_overlap_scheduler_with_a_least_number_of_tokens(self):
        flags = ("--preferred-sampling-params", '{"min_new_tokens": 1}')
        with self.serve(*flags, prelude=OVERLAP) as server:
            self.check_a_held_clip(server, self.family)

    def test_a_server_whose_slots_are_taken(self):
        endless = {"max_new_tokens": 3000, "ignore_eos": True}
        with self.serve("--max-running-requests", "1") as server:
            running = {"text": "Hello", "sampling_params": endless, "stream": True}
            with server._http.post(f"{server.url}/generate", json=running, stream=True) as stream:
                lines = stream.iter_lines()  # dropping it would close the connection
                next(lines)
                ask(server, body(self.family, videos=[long_clip()]))
            self.assertEqual((calls(server, "fast"), calls(server, "stock")), (0, 1))

    def test_an_abort_of_all_just_before_an_early_request_is_sent(self):
        with self.serve(prelude=ABORT_BEFORE_SENDING) as server:
            reply = server.post("/generate", body(self.family, videos=[long_clip()]), timeout=60)
            self.assertRegex(reply.text, "(?i)abort")

    def test_pages_of_the_kv_cache(self):
        with self.serve("--page-size", "16") as server:
            self.check_a_held_clip(server, self.family, page=16)

    def test_two_tokenizer_workers(self):
        flags = ("--tokenizer-worker-num", "2", "--enable-metrics")
        with server_for(self.family, "on", *flags, command=IMPORT_FIRST) as server:  # workers are spawned
            server.wait(600, times=2)  # each sends a warm-up image
            before = prefilled(server)
            info = server.post("/generate", body(self.family, videos=[long_clip()])).json()["meta_info"]
            self.assertEqual((prefilled(server) - before, calls(server, "fast")), (info["prompt_tokens"], 1))

    def test_two_ranks(self):
        with self.serve("--tp-size", "2") as server:
            self.check_a_held_clip(server, self.family, ranks=2)

    def test_two_ranks_share_one_video(self):
        with self.serve("--tp-size", "2", "--mm-enable-dp-encoder", prelude=PATCHES) as server:
            start = len(server.log())
            self.check_a_held_clip(server, self.family, ranks=2)
            found = re.findall(r"RANK (\d+) ENCODES (\d+)", server.log()[start:])
        by_rank = [sum(int(count) for pid, count in found if pid == own) for own in dict(found)]
        self.assertEqual(len(by_rank), 2)
        self.assertLessEqual(max(by_rank), 0.55 * sum(by_rank))

    def test_a_weight_update_in_between(self):
        request = body(self.family, videos=[long_clip()])
        with self.serve() as server:
            old = self.plain_answer(server, request)
            with flag(self.folder, "HOLD"):
                reply = self.start_held(server, request)
                server.post("/pause_generation", {"mode": "in_place"}).raise_for_status()
                update = {"model_path": str(with_a_silent_tower(self.family))}
                server.post("/update_weights_from_disk", update).raise_for_status()
                server.post("/continue_generation", {}).raise_for_status()
            answer = answers.logprobs(reply.result().json())
            flush(server)
            self.assert_same_answer(answer, self.plain_answer(server, request))
            self.assertGreater(answers.largest_difference(answer, old), 0.01)

    @parameterized.expand([("no prefix cache", "--disable-radix-cache"), ("data-parallel", "--dp-size", "2")])
    def test_a_server_on_which_it_steps_aside(self, reason, *flags):
        with self.serve(*flags) as server:
            ask(server, body(self.family, videos=[long_clip()]))
            self.assertEqual((calls(server, "fast"), calls(server, "stock")), (0, 1))
            self.assertRegex(server.log(), f"early_prefill leaves a call.*{reason}")
