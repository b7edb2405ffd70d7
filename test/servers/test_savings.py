"""From a server's metrics to a setting that saves more, and the dashboard in the real Prometheus."""

import contextlib
import io
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

from sglang_vl_fastpath import commands
from sglang_vl_fastpath.commands.bench import client, workloads
from sglang_vl_fastpath.commands.bench.results import Results
from sglang_vl_fastpath.commands.remote import Remote, RemoteError
from sglang_vl_fastpath.testing.samples import data_url, mp4_clip
from sglang_vl_fastpath.testing.server import free_port
from support import run_python
from support.servers import ServerTestCase, ask, booted, requests_for, server_for

DOCS = Path(__file__).parents[2] / "docs"
# An H100's defaults, and a cache whose MiB are real ones
AS_ON_AN_H100 = {"SGLANG_VLM_CACHE_SIZE_MB": "0", "FASTPATH_PROBE_CACHE_SCALE": "1"}
FLAGS = ("--enable-metrics", "--chunked-prefill-size", "8192")
# Another plugin's tower, which costs the tower's patches and is not sliced
OTHER_TOWER = """
from sglang.srt.models import qwen3_vl
Tower = qwen3_vl.Qwen3VLMoeVisionModel
build = Tower.__init__

def as_another(self, *args, **kwargs):
    build(self, *args, **kwargs)
    self.__class__ = type("Other", (Tower,), {"forward": Tower.forward})

Tower.__init__ = as_another
"""
AGENT = workloads.generated("agent_window", 0, 1)


def advise(url):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        return commands.main(["advise", "--url", url]), text.getvalue()


def passes_for_the_agent(server):
    before = sum(server.tower_passes().values())
    answers = [client.logprobs(server, turn) for turn in AGENT.requests(0)]
    return sum(server.tower_passes().values()) - before, answers


@contextlib.contextmanager
def prometheus(**targets):
    """Yields a function that runs a query."""
    tracks = [
        {"targets": [one.url.partition("//")[2]], "labels": {"track": name}} for name, one in targets.items()
    ]
    config = {"scrape_configs": [{"job_name": "sglang", "scrape_interval": "1s", "static_configs": tracks}]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prometheus.yml").write_text(json.dumps(config))
        api = Remote(address := f"127.0.0.1:{free_port()}")
        command = [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--log.level=error",
        ]
        with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:

            def query(text):
                reply = api._http.get(f"{api.url}/api/v1/query", params={"query": text}, timeout=30).json()
                return [float(one["value"][1]) for one in reply["data"]["result"]]

            try:
                wait_for(lambda: api.get("/-/ready").ok and sum(query("up")) == len(targets))
                yield query
            finally:
                process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(RemoteError):
            if condition():
                return
        time.sleep(0.3)
    raise AssertionError("Prometheus did not see what the servers should report")


class TestSavings(ServerTestCase):
    @pytest.mark.rare
    def test_advice_takes_the_agent_from_12_passes_to_6(self):
        with server_for("qwen3_vl", "on", *FLAGS, env=AS_ON_AN_H100) as first:
            first.post("/flush_cache?timeout=60").raise_for_status()
            passes, answers = passes_for_the_agent(first)
            code, advice = advise(f"{first.url}/v1/")
            print(advice)
            self.assertEqual((passes, code), (12, 0), advice)
            self.assertRegex(advice, r"had 9 of 1[56] items(?s:.*)seen 21,120 of its")
            self.assertLessEqual(len(advice.splitlines()), 24)
            settings = dict(re.findall(r"(SGLANG_VLM_\w+)=(\d+)", advice))
            with server_for("qwen3_vl", "on", *FLAGS, env=AS_ON_AN_H100 | settings) as second:
                second.post("/flush_cache?timeout=60").raise_for_status()
                self.assertEqual(passes_for_the_agent(second), (6, answers))
                self.assertIn("No setting would save", advise(second.url)[1])
                self.check_the_benchmark(first, second)

    def check_the_benchmark(self, first, second):
        file = Path(self.enterContext(tempfile.TemporaryDirectory()), "run.json")
        flags = ["--first-url", first.url, "--second-url", second.url, "--rounds", 1, "--json", file]
        done = run_python("-m", "sglang_vl_fastpath", "bench", "--workload", "agent_window", *flags)
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])
        results = Results.load(file)
        [passes] = (row.samples for row in results.rows if row.metric == "tower passes")
        self.assertEqual(passes, {"first": [12], "second": [6]})
        self.assertEqual(results.agreement[0]["same tokens"], "48 of 48")

    def test_evictions_faults_the_dashboard_and_servers_that_lack_something(self):
        ours = server_for(
            "qwen3_vl", "on,-qwen3_video_size", *FLAGS, env={"SGLANG_VL_FASTPATH_CACHE_MB": "8"}
        )
        stock = server_for("qwen3_vl", "off", *FLAGS, "--api-key", "secret")
        damaged = server_for("qwen3_vl", "on", "--enable-metrics", prelude=OTHER_TOWER)
        with booted(ours, stock, damaged):
            self.assertRegex(advise(stock.url)[1], "wants an API key")
            with mock.patch.dict(os.environ, OPENAI_API_KEY="secret"):
                self.assertEqual(advise(stock.url)[0], 2)
                self.assertRegex(advise(stock.url)[1], "does not run sglang_vl_fastpath")
            with self.subTest("the dashboard"):
                self.check_the_dashboard(ours, stock, damaged)
            for _ in range(2):
                passes_for_the_agent(ours)
            client.logprobs(ours, workloads.chat("?", data_url(mp4_clip(96, 64, 8), "video/mp4")))
            advice = advise(ours.url)[1]
            self.assertRegex(advice, r"SGLANG_VL_FASTPATH_CACHE_MB=16\n.*8 MiB evicted")
            self.assertIn("Add +qwen3_video_size to SGLANG_VL_FASTPATH", advice)
        code, message = advise(ours.url)
        self.assertEqual((code, "cannot be reached" in message), (2, True))

    def check_the_dashboard(self, server, stock, damaged):
        if not shutil.which("prometheus") and not os.environ.get("FASTPATH_TESTS_NEED_PROMETHEUS"):
            self.skipTest("needs Prometheus, which .ci/run installs")
        panels = json.loads((DOCS / "grafana.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        block = (DOCS / "monitoring.md").read_text().partition("```promql\n")[2].partition("```")[0]
        *alerts, latency = [line for line in block.splitlines() if line and not line.startswith("#")]
        with prometheus(canary=server, stock=stock, damaged=damaged) as query:
            for turn in (
                *AGENT.requests(1)[:2],
                workloads.chat("?", data_url(mp4_clip(96, 64, 9), "video/mp4")),
            ):
                client.logprobs(server, turn)
                time.sleep(1.2)  # a rate needs two scrapes of a series, and SGLang's appear with a request
            wait_for(lambda: query('sglang_vl_fastpath_patches_encoded_total{kind="video"} > 0'))
            for text in (*queries, latency):
                instance = server.url.partition("//")[2]
                found = query(text.replace("$__rate_interval", "5m").replace("$instance", instance))
                self.assertTrue(any(map(math.isfinite, found)), text)
            self.check_the_alerts(alerts, query, damaged)

    def check_the_alerts(self, alerts, query, damaged):
        def firing(track):
            return [bool(query(alert.replace('"canary"', f'"{track}"'))) for alert in alerts]

        self.assertEqual(firing("stock"), [True, False, False])
        self.assertEqual(firing("damaged"), [False, True, False])
        ask(damaged, requests_for("qwen3_vl")["video"])
        wait_for(lambda: firing("damaged") == [False, True, True])
        self.assertEqual(firing("canary"), [False] * 3)
