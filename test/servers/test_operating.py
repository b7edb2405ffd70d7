"""What an operator sees: the summary, the metrics, and a boot that `strict` stops."""

import inspect
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import sglang
from parameterized import parameterized
from prometheus_client.parser import text_string_to_metric_families

import sglang_vl_fastpath
from sglang_vl_fastpath.testing import answers, parts
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from sglang_vl_fastpath.testing.server import IMPORT_FIRST, ServerError
from support import run_python
from support.fixes import is_old_line
from support.servers import SERVE, TWO_CORES, ServerTestCase, ask, booted, server_for

FAMILY = "qwen3_vl"
PAGE = Path(__file__).parents[2] / "docs/monitoring.md"
HOOK_A_TOWER = """
from sglang.srt.models.{} import {} as Tower
stock = Tower.forward
Tower.forward = lambda *args, **kwargs: stock(*args, **kwargs)
"""


def scrape(server):
    """Our samples, by their name and their labels' values."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [
        one for family in families for one in family.samples if one.name.startswith("sglang_vl_fastpath_")
    ]
    return Counter(
        {
            (
                one.name.removeprefix("sglang_vl_fastpath_"),
                *dict(sorted(one.labels.items())).values(),
            ): one.value
            for one in samples
        }
    )


def has_metrics_files(server):
    """Whether a process has mapped a file of the kind that our `patch_applied` gauge is kept in."""
    return any("gauge_livemin" in area.path for one in server.processes() for area in one.memory_maps())


def changed_sglang():
    """A copy of SGLang in which the code of one patch differs, as after an upgrade."""
    folder = parts.scratch() / "upgraded"
    shutil.copytree(Path(sglang.__file__).parent, folder / "sglang", copy_function=os.symlink)
    file = folder / "sglang/srt/models/qwen3_vl.py"
    text, count = re.subn(
        r"(    def rot_pos_emb\((?s:.*?):\n)(?=        \S)", r"\1        _ = 0\n", file.read_text()
    )
    assert count == 1
    file.unlink()  # it is a link to the installed one
    file.write_text(text)
    return folder


class TestReports(ServerTestCase):
    def test_the_summary_and_the_metrics(self):
        env = {"SGLANG_VL_FASTPATH_CACHE_MB": "24", "SGLANG_VLM_CACHE_SIZE_MB": "0"}
        # A patch that only another family needs is skipped, which `strict` allows.
        prelude = HOOK_A_TOWER.format("glm4v", "Glm4vVisionModel")
        server = server_for(FAMILY, "exact,strict", "--enable-metrics", env=env, command=SERVE)
        quiet = server_for(FAMILY, "on,strict,-qwen_media", prelude=prelude)
        with booted(server, quiet):
            summaries = re.findall(
                r"\[pid (\d+)\] INFO: patched (.*); the (\w+) process of qwen3_vl;", server.log()
            )
            self.assertEqual(sorted(role for _, _, role in summaries), ["http", "scheduler"])
            self.assertEqual(server.log().count("INFO: patched"), len({pid for pid, _, _ in summaries}))
            self.assertNotRegex(" ".join(names for _, names, _ in summaries), "glm|qwen2")
            roles = {role: names for _, names, role in summaries}
            self.assertNotRegex(roles["http"], "layout|encode_once")
            self.assertNotRegex(roles["scheduler"], "media_cache|qwen_checks")
            self.assertNotIn("met a fault", server.log())
            self.check_the_metrics(server)
            self.assertIn("skipped glm4v_layout", quiet.log())
            patched = set().union(*quiet.patches("patched").values())
            self.assertEqual(patched & {"qwen_media", "disconnects", "media_cache"}, {"media_cache"})
            done = run_python("-m", "sglang_vl_fastpath", "advise", "--url", quiet.url)
            self.assertEqual((done.returncode, "has no metrics" in done.stderr), (2, True), done.stderr)
            self.assertEqual([has_metrics_files(one) for one in (server, quiet)], [True, False])

    def check_the_metrics(self, server):
        before, passes = scrape(server), sum(server.tower_passes().values())
        version = sglang_vl_fastpath.__version__
        self.assertEqual([before["info", "exact", role, version] for role in ("http", "scheduler")], [1, 1])
        self.assertEqual({value for key, value in before.items() if key[0] == "patch_applied"}, {1})

        video = answers.request(FAMILIES[FAMILY], [], [mp4_clip(192, 128, 100)])
        ask(server, video)
        chunks = -(-server.post("/generate", video).json()["meta_info"]["prompt_tokens"] // 256)
        grown = scrape(server) - before
        self.assertEqual(sum(server.tower_passes().values()) - passes, 1)
        self.assertEqual(grown["tower_passes_saved_total",], chunks - 1)
        self.assertEqual((grown["cache_hits_total",], grown["cache_misses_total",]), (1, 1))
        self.assertEqual(grown["video_admission_wait_seconds_count",], 1)
        self.assertEqual(grown["fast_calls_total", "qwen_checks"], 2)  # from the HTTP process
        self.assertEqual(grown["fast_calls_total", "qwen3_vl_layout"], 1)  # from the scheduler
        self.assertEqual(grown["fast_calls_total", "media_cache"], 1)  # the hit, and not the miss
        self.assertAlmostEqual(grown["saved_seconds_total", "video"], grown["prepare_seconds_total", "video"])
        self.assertTrue(grown["saved_seconds_total", "video"] and not grown["prepare_seconds_total", "image"])
        self.assertEqual(
            (grown["tower_passes_total", "video"], grown["patches_encoded_again_total", "video"]), (1, 0)
        )

        for seed in range(6):
            ask(server, answers.request(FAMILIES[FAMILY], [encode_image(picture(640, 640, seed))]))
        after = scrape(server)
        self.assertTrue(after["cache_evictions_total",] and 0 < after["cache_bytes",] <= 24 << 20, after)
        self.assertEqual(after.keys(), before.keys())  # no request adds a series
        left = {key[1] for key, value in (after - before).items() if key[0] == "stock_calls_total"}
        self.assertEqual(left, set())  # so the canary's query is silent for ordinary requests
        ask(server, video)
        # Each finds its video in the cache. We refuse the first, and SGLang the second.
        for more in ("<|vision_start|>", "long " * 14000):
            before = scrape(server)
            self.assertEqual(
                server.post("/generate", video | {"text": video["text"] + more}).status_code, 400
            )
            grown = scrape(server) - before
            self.assertEqual((grown["cache_hits_total",], grown["saved_seconds_total", "video"]), (1, 0))
        server.post("/flush_cache?timeout=60").raise_for_status()
        self.assertEqual(scrape(server)["cache_bytes",], 0)

        series = re.findall(r"(?m)^\| (`.*?) \|", PAGE.read_text())
        documented = set(re.findall(r"`(\w+)`", " ".join(series)))
        self.assertEqual(documented, {name for name, *_ in after if not name.endswith(("_sum", "_count"))})


class TestStrict(ServerTestCase):
    def assert_refuses(self, server, reason):
        self.addCleanup(server.stop)
        self.assertRaises(ServerError, server.start().wait, 600)
        self.assertNotIn(server.process.poll(), (None, 0))
        self.assertRegex(server.log(), rf"refuses to start(?s:.*){reason}")

    @parameterized.expand([("on,strict,-qwen_mrop", "-qwen_mrop"), ("onn", "onn")])
    @pytest.mark.rare
    def test_a_typo_stops_sglang_serve(self, setting, word):
        self.assert_refuses(
            server_for(FAMILY, setting, command=SERVE), f"unknown word '{word}'. The modes are"
        )

    @pytest.mark.rare
    def test_an_upgrade_that_loses_a_needed_patch_stops_sglang_serve(self):
        command = ["bash", "-c", f'PYTHONPATH={changed_sglang()}:$PYTHONPATH exec "$@"', "-", *SERVE]
        self.assert_refuses(
            server_for(FAMILY, "on,strict", command=command), "qwen3_vl_layout: .*rot_pos_emb differs"
        )

    def test_so_does_a_hook_by_someone_else(self):
        prelude = HOOK_A_TOWER.format("qwen3_vl", "Qwen3VLMoeVisionModel")
        self.assert_refuses(
            server_for(FAMILY, "on,strict", prelude=prelude), "someone else has already patched"
        )

    @pytest.mark.rare
    def test_so_does_a_setting_that_bypasses_the_tower(self):
        env = {"SGLANG_VIT_ENABLE_CUDA_GRAPH": "1"}
        server = server_for(FAMILY, "on,strict", "--tokenizer-worker-num", "2", env=env)
        self.assert_refuses(server, "qwen3_vl_layout: ViT graph mode is on(?s:.*)qwen3_vl_norm: it needs")

    @pytest.mark.rare
    def test_so_does_a_tokenizer_worker_alone(self):
        env = {"SGLANG_MM_SKIP_COMPUTE_HASH": "1"}  # which only the process that has the cache objects to
        server = server_for(FAMILY, "on,strict", "--tokenizer-worker-num", "2", env=env, command=SERVE)
        self.assert_refuses(server, "media_cache: SGLANG_MM_SKIP_COMPUTE_HASH")

    @pytest.mark.rare
    def test_so_do_the_workers_of_an_encoder_server(self):
        env = TWO_CORES | {"SGLANG_VIT_ENABLE_CUDA_GRAPH": "1", "SGLANG_HOST_IP": "127.0.0.1"}
        server = server_for(
            FAMILY, "on,strict", "--encoder-only", "--dp-size", "2", env=env, command=IMPORT_FIRST
        )
        self.assert_refuses(server, "qwen3_vl_layout: ViT graph mode is on")

    @pytest.mark.rare
    def test_so_does_the_rust_server(self):
        server = server_for(FAMILY, "on,strict", env={"SGLANG_RUST_SERVER": "1"})
        self.assert_refuses(server, "media_cache: SGLANG_RUST_SERVER is set")

    @pytest.mark.also_on("older_sglang_rarely")
    def test_so_does_the_gateways_grpc_mode(self):
        from sglang.srt.server_args import ServerArgs

        has_the_mode = "smg_grpc_mode" in inspect.signature(ServerArgs).parameters
        self.assertEqual(
            has_the_mode, is_old_line(), "see whether this release's gateway bypasses the processor"
        )
        if has_the_mode:
            server = server_for(FAMILY, "on,strict", "--smg-grpc-mode", command=SERVE)
            self.assert_refuses(server, "clear_background: under --smg-grpc-mode")
