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
from parameterized import parameterized

from sglang_vl_fastpath import commands
from sglang_vl_fastpath.commands.bench import client, workloads
from sglang_vl_fastpath.commands.bench.results import Results
from sglang_vl_fastpath.commands.remote import Remote, RemoteError
from sglang_vl_fastpath.common.cache_limits import LIFETIME, MEDIA
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from sglang_vl_fastpath.testing.server import STOCK, free_port
from support import run_python
from support.kept import shm_of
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
    def misses_in_a_third_round(self, server, cause, pause=0):
        """Of 12 screenshots that come in turn, and take 32 MiB."""
        shots = [workloads.chat("?", data_url(encode_image(picture(1280, 720, seed)))) for seed in range(12)]
        counts = []
        for _ in range(3):
            time.sleep(pause)
            for one in shots:
                client.logprobs(server, one)
            counts.append(Remote(server.url).figures().by("cache_misses_by_cause_total", "cause")[cause])
        return counts[2] - counts[1]

    @parameterized.expand([("evicted", "8"), ("no_room", "2")])
    @pytest.mark.rare
    def test_the_advised_budget_ends_the_misses(self, cause, megabytes):
        with server_for("qwen3_vl", "on", *FLAGS, env={MEDIA: megabytes}) as server:
            self.assertGreater(self.misses_in_a_third_round(server, cause), 6)
            [advised] = re.findall(rf"{MEDIA}=(\d+)", advise(server.url)[1])
        self.assertLess(int(advised), 2 * 32)
        with server_for("qwen3_vl", "on", *FLAGS, env={MEDIA: advised}) as server:
            self.assertEqual(self.misses_in_a_third_round(server, cause), 0)
            self.assertIn("nothing to advise", advise(server.url)[1])

    @pytest.mark.rare
    def test_a_longer_lifetime_and_more_shared_memory_end_theirs(self):
        lacking = {
            "expired": (f"Raise {LIFETIME}", {"env": {LIFETIME: "1"}}),
            "shared_memory_full": (
                "Enlarge /dev/shm",
                {"env": {MEDIA: "64"}, "command": (*shm_of(16), *STOCK)},
            ),
        }
        with server_for(
            "qwen3_vl", "on", *FLAGS, env={MEDIA: "64"}, command=(*shm_of(128), *STOCK)
        ) as mended:
            for cause, (advice, lack) in lacking.items():
                with server_for("qwen3_vl", "on", *FLAGS, **lack) as server:
                    self.assertGreater(self.misses_in_a_third_round(server, cause, 2), 6)
                    self.assertEqual(re.findall(r"(?m)^\d\. (\S+ [^\s,]+)", advise(server.url)[1]), [advice])
                self.assertEqual(self.misses_in_a_third_round(mended, cause, 2), 0)

    @pytest.mark.rare
    def test_the_benchmark_never_flushes_running_servers_and_its_rounds_are_cold(self):
        settings = ("on,-embedding_cache", "on")
        with booted(*(server_for("qwen3_vl", one, *FLAGS, env=AS_ON_AN_H100) for one in settings)) as servers:
            file = Path(self.enterContext(tempfile.TemporaryDirectory()), "run.json")
            flags = [
                "--first-url",
                servers[0].url,
                "--second-url",
                servers[1].url,
                "--rounds",
                2,
                "--json",
                file,
            ]
            done = run_python("-m", "sglang_vl_fastpath", "bench", "--workload", "agent_window", *flags)
            self.assertEqual(done.returncode, 0, done.stderr[-3000:])
            self.assertEqual(["/flush_cache" in server.log() for server in servers], [False, False])
            self.assertIn("Kept embeddings spared 18 tower passes", advise(f"{servers[1].url}/v1/")[1])
        results = Results.load(file)
        [passes] = (row.samples for row in results.rows if row.metric == "tower passes")
        self.assertEqual(passes, {"first": [12, 12], "second": [6, 6]})

    @pytest.mark.rare
    def test_evictions_the_dashboard_and_servers_that_lack_something(self):
        ours = server_for("qwen3_vl", "on", *FLAGS, env={MEDIA: "8"})
        stock = server_for("qwen3_vl", "off", *FLAGS, "--api-key", "secret")
        damaged = server_for("qwen3_vl", "on", "--enable-metrics", prelude=OTHER_TOWER)
        with booted(ours, stock, damaged):
            self.assertRegex(advise(stock.url)[1], "wants an API key")
            with mock.patch.dict(os.environ, OPENAI_API_KEY="secret"):
                self.assertEqual(advise(stock.url)[0], 2)
                self.assertRegex(advise(stock.url)[1], "does not run sglang_vl_fastpath")
            broken = workloads.chat("?", data_url(encode_image(picture(640, 480))[:9000]))
            for _ in range(3):
                self.assertRaises(client.Refused, client.logprobs, ours, broken)
            self.assertIn("nothing to advise", advise(ours.url)[1])
            with self.subTest("the dashboard"):
                self.check_the_dashboard(ours, stock, damaged)
            for turn in AGENT.requests(0) * 2:
                client.logprobs(ours, turn)
            self.assertRegex(advise(ours.url)[1], rf"had been evicted(?s:.*){MEDIA}=\d\d\n")
        code, message = advise(ours.url)
        self.assertEqual((code, "cannot be reached" in message), (2, True))

    def check_the_dashboard(self, server, stock, damaged):
        if not shutil.which("prometheus") and not os.environ.get("FASTPATH_TESTS_NEED_PROGRAMS"):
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
