"""Users' pixels go when they should: on a flush, after their lifetime, and however the server ends."""

import os
import signal
import time
import uuid
from pathlib import Path

import pytest
import requests
from parameterized import parameterized

from sglang_vl_fastpath.commands.remote import Remote
from sglang_vl_fastpath.testing.server import STOCK
from support.kept import folders_of, kept_bytes
from support.servers import ServerTestCase, ask, requests_for, server_for

FAMILY = "qwen2_5_vl"


def held(server):
    """Whether it has pixels, and whether it has embeddings."""
    return kept_bytes(server) > 0, Remote(server.url).figures().total("embedding_bytes") > 0


def fill(server):
    body = requests_for(FAMILY)["both"]
    for _ in range(4):  # each with a start that the prefix cache does not have
        ask(server, body | {"text": uuid.uuid4().hex + body["text"]})


class TestLeftovers(ServerTestCase):
    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.1)

    def server(self, *flags, command=None):
        env = {"SGLANG_VLM_CACHE_SIZE_MB": "0"}
        return self.enterContext(
            server_for(FAMILY, "on", "--enable-metrics", *flags, env=env, command=command)
        )

    def test_a_flush_while_busy_and_a_kill(self):
        self.check(self.server(), signal.SIGKILL)

    @parameterized.expand([(signal.SIGKILL,), (signal.SIGHUP,)])
    @pytest.mark.rare
    def test_with_two_workers(self, how):
        server = self.server("--tokenizer-worker-num", "2", command=STOCK).wait(600, times=2)
        server._http.headers["Connection"] = "close"  # so that both get requests
        self.check(server, how)

    def check(self, server, how):
        fill(server)
        self.assertEqual(held(server), (True, True))
        body = {"text": "?", "stream": True, "sampling_params": {"max_new_tokens": 9000, "ignore_eos": True}}
        with requests.post(f"{server.url}/generate", json=body, stream=True, timeout=60) as busy:
            lines = busy.iter_lines()
            next(lines)
            self.assertFalse(server.post("/flush_cache?timeout=0.2").ok)
            self.assertEqual(held(server), (False, False))

        fill(server)
        self.assertEqual(held(server), (True, True))
        folders = [Path("/dev/shm", one.name) for one in folders_of(server)]
        self.assertTrue(kept_bytes(server))
        os.killpg(server.process.pid, how)
        self.until(lambda: not any(one.exists() for one in folders))
