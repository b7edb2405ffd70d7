"""`byte_pixels` and `frame_slices` on real servers, in each way of deploying them."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.server import STOCK, free_port
from support.servers import (
    NO_CACHE,
    ROUNDING,
    ServerTestCase,
    ask,
    ask_all,
    booted,
    requests_for,
    retire,
    right_answers_for,
    server_for,
    stock_for,
    users_of,
)

FAMILY = "qwen3_vl"
STOCK_SCHEDULER = """
from sglang.srt.managers import scheduler
build = scheduler.configure_scheduler_process

def as_stock(*args, **kwargs):
    import sglang_vl_fastpath
    sglang_vl_fastpath.revert()
    return build(*args, **kwargs)

scheduler.configure_scheduler_process = as_stock
"""
# NIXL moves the KV cache. It and SGLang talk over the loopback device alone.
LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "UCX_NET_DEVICES": "lo"}
# SGLang tells NIXL that the KV cache is on a GPU, wherever it is.
IN_HOST_MEMORY = """
import wrapt
from nixl._api import nixl_agent

def on_the_host(method, agent, args, kwargs):
    swap = lambda value: "DRAM" if isinstance(value, str) and value == "VRAM" else value
    return method(*map(swap, args), **{name: swap(value) for name, value in kwargs.items()})

for name in ("register_memory", "get_reg_descs", "get_xfer_descs", "prep_xfer_dlist"):
    wrapt.wrap_function_wrapper(nixl_agent, name, on_the_host)
"""


class TestNewMedia(ServerTestCase):
    def assert_near(self, ours, stock):
        self.assertLessEqual(answers.largest_difference(ours, stock), ROUNDING)

    @parameterized.expand(
        [
            ("tensor_parallel", FAMILY, 2, 1, "--tp-size", "2"),
            ("data_parallel_encoder", FAMILY, 2, 1, "--tp-size", "2", "--mm-enable-dp-encoder"),
            ("replicas_and_workers", "qwen2_vl", 1, 2, "--dp-size", "2", "--tokenizer-worker-num", "2"),
        ]
    )
    @pytest.mark.rare
    @pytest.mark.also_on("older_sglang_rarely", case="tensor_parallel")
    def test_deployments(self, _, family, ranks, replicas, *flags):
        self.addCleanup(retire, family)
        command = STOCK if replicas > 1 else None  # tokenizer workers cannot start from a forked server
        with server_for(family, "on,strict", *flags, env=NO_CACHE, command=command) as server:
            server.wait(600, times=replicas)  # each worker sends a warm-up image
            before = sum(server.tower_passes().values())
            ask(server, requests_for(family)["video"])
            self.assertAlmostEqual(sum(server.tower_passes().values()) - before, ranks)
            for _ in range(replicas):  # which take turns
                server.post("/flush_cache?timeout=60").raise_for_status()
                self.assert_agree(ask_all(server, family), right_answers_for(family), "on")
                ask(server, requests_for(family)["video"])
            self.assertEqual(users_of(server, "frame_slices"), 2)
            self.assertGreaterEqual(users_of(server, "byte_pixels"), 3)
            self.assertNotRegex(server.log(), r"sglang_vl_fastpath\[pid \d+\] WARNING")

    @pytest.mark.also_on("older_sglang_rarely")
    def test_samples_and_a_session(self):
        video, images = (requests_for(FAMILY)[name] for name in ("video", "five images"))

        def talk(server):
            three = video | {"sampling_params": video["sampling_params"] | {"n": 3}}
            replies = [answers.logprobs(one) for one in server.post("/generate", three).json()]
            server.post("/flush_cache?timeout=60").raise_for_status()
            session = {"id": server.post("/open_session", {"capacity_of_str_len": 1000}).json()}
            replies.append(ask(server, video | {"rid": "first", "session_params": session}))
            replies.append(ask(server, images | {"session_params": session | {"rid": "first"}}))
            server.post("/close_session", {"session_id": session["id"]}).raise_for_status()
            return replies

        video = video | {"sampling_params": video["sampling_params"] | {"max_new_tokens": 1}}
        with server_for(FAMILY, "on,-fixes", env=NO_CACHE) as ours:
            for found, expected in zip(talk(ours), talk(stock_for(FAMILY)), strict=True):
                self.assert_near(found, expected)
            self.assertEqual((users_of(ours, "frame_slices"), users_of(ours, "byte_pixels")), (1, 2))

    @pytest.mark.rare
    def test_a_scheduler_without_the_patch_gets_no_bytes(self):
        with server_for(FAMILY, "on,+byte_pixels", prelude=STOCK_SCHEDULER) as server:
            self.assert_agree(ask_all(server, FAMILY), right_answers_for(FAMILY), "on")
            self.assertEqual(users_of(server, "byte_pixels"), 0)
            self.assertIn("byte_pixels is not used: a scheduler lacks it", server.log())

    @pytest.mark.rare
    def test_prefill_and_decode_on_servers_of_their_own(self):
        port = free_port()
        flags = ("--disaggregation-transfer-backend", "nixl", "--disaggregation-bootstrap-port", str(port))
        flags += ("--disaggregation-decode-retraction-backup", "cpu_tensor")  # the default needs CUDA
        servers = [
            server_for(
                FAMILY,
                "on,strict",
                "--disaggregation-mode",
                mode,
                *flags,
                env=NO_CACHE | LOOPBACK,
                prelude=IN_HOST_MEMORY,
            )
            for mode in ("prefill", "decode")
        ]
        with booted(*servers) as (prefill, decode), ThreadPoolExecutor() as pool:
            for name in ("video", "five images"):
                room = {
                    "bootstrap_host": "127.0.0.1",
                    "bootstrap_port": port,
                    "bootstrap_room": uuid.uuid4().int >> 70,
                }
                body, before = requests_for(FAMILY)[name] | room, sum(prefill.tower_passes().values())
                first = pool.submit(prefill.post, "/generate", body)
                reply = decode.post("/generate", body).json()
                first.result().raise_for_status()
                # The second token is the decode server's, from the KV cache that it was sent.
                del reply["meta_info"]["output_token_ids_logprobs"][0]
                self.assert_near(answers.logprobs(reply), right_answers_for(FAMILY)[name][1:])
                items = len(body["image_data"] or body["video_data"])
                self.assertAlmostEqual(sum(prefill.tower_passes().values()) - before, items)
            self.assertEqual((users_of(prefill, "frame_slices"), users_of(prefill, "byte_pixels")), (1, 2))
            self.assertEqual(decode.tower_passes(), {})
