import json
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import psutil

from bench import report, timing
from bench.results import Results, Row
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import run_python
from support.cards import pretending
from support.servers import QUICK_BOOT

TOOLS = Path(__file__).parents[2] / "tools"
BENCHMARK = TOOLS / "benchmark.py"
STORED = Path(__file__).with_name("results_v1.json")


def row(stock, ours, **options):
    return Row("op", "case", "time", "ms", {"stock": list(stock), "fastpath": list(ours)}, **options)


class TestStatistics(unittest.TestCase):
    def verdicts(self, gain):
        """Of 300 runs on a machine that drifts by 2x between rounds, and by 10% within one."""
        rng = np.random.default_rng(0)
        runs = rng.uniform(1, 2, (300, 1, 5)) * rng.lognormal(0, 0.1, (300, 2, 5))
        return [row(stock * gain, ours).ratio().verdict for stock, ours in runs]

    def test_noise_is_no_measurable_difference(self):
        self.assertGreater(self.verdicts(1).count("no measurable difference"), 292)

    def test_real_differences_show(self):
        self.assertGreater(self.verdicts(2).count("better"), 292)
        self.assertGreater(self.verdicts(0.5).count("worse"), 292)

    def test_direction(self):
        self.assertAlmostEqual(row([2, 4], [1, 2]).ratio().value, 2)
        self.assertAlmostEqual(row([2, 4], [1, 2], higher_is_better=True).ratio().value, 0.5)
        self.assertIsNone(row([0, 4], [1, 2]).ratio())

    def test_a_wrong_output_is_not_timed(self):
        case = timing.Case(
            "op", "case", {"stock": timing.Side(lambda: 1), "fastpath": timing.Side(lambda: 2)}
        )
        self.assertRaisesRegex(AssertionError, "fastpath differs", timing.measure, case, 2)


class TestCommands(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_results_of_format_1_open_whole(self):
        results = Results.load(STORED)
        results.save(self.folder / "again.json")
        rounded = {"parse_float": lambda text: round(float(text), 6)}
        self.assertEqual(
            *(json.loads(file.read_text(), **rounded) for file in (STORED, self.folder / "again.json"))
        )
        self.assertIn("| TTFT median, ms", report.render(results, markdown=True))

    def test_runs_are_joined_only_from_one_machine(self):
        first, second = Results.load(STORED), Results.load(STORED)
        self.assertEqual(Results.joined([first, second]).rows, first.rows * 2)
        second.hardware["cores"] += 1
        self.assertRaisesRegex(ValueError, "different hardware", Results.joined, [first, second])

    def test_results_of_a_later_format_are_refused(self):
        (file := self.folder / "later.json").write_text('{"format_version": 99}')
        self.assertRaisesRegex(ValueError, "format version 99", Results.load, file)

    def test_ops_with_every_output(self):
        outputs = {"--json": "out.json", "--markdown": "out.md", "--chart": "out.png"}
        flags = [f"{flag}={self.folder / name}" for flag, name in outputs.items()]
        done = run_python(
            BENCHMARK, "ops", "--only", "get_rope_index", "--match", "64x22", "--rounds", 2, *flags
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(
            list(Results.load(self.folder / "out.json").rows[1].samples),
            ["stock", "fastpath", "transformers"],
        )
        self.assertIn("### get_rope_index", (self.folder / "out.md").read_text())
        self.assertEqual((self.folder / "out.png").read_bytes()[1:4], b"PNG")

    def test_ops_on_a_pretend_h100(self):
        for name, match, rows in (("media_processor", "6 s of", 4), ("tower", "smallest", 8)):
            only = ["--only", name, "--match", match, "--rounds", 2, "--json", self.folder / "out.json"]
            done = run_python(BENCHMARK, "ops", *only, env=pretending("h100"))
            self.assertEqual(done.returncode, 0, done.stderr[-4000:])
            cases = [row.case for row in Results.load(self.folder / "out.json").rows]
            self.assertEqual(len(cases), rows, cases)
        self.assertIn("glm4v, smallest image, never seen, +triton", cases)

    def test_ops_without_sglang_names_its_baseline(self):
        hide = f"import runpy, sys; sys.modules['sglang'] = None; sys.path.insert(0, {str(TOOLS)!r}); "
        code = hide + f"runpy.run_path({str(BENCHMARK)!r}, run_name='__main__')"
        done = run_python(
            "-c", code, "ops", "--only", "get_rope_index_glm4v", "--match", "image", "--rounds", 2
        )
        self.assertIn("The baseline is 'plain torch'", done.stdout, done.stderr)

    def test_serve_on_a_folder(self):
        (self.folder / "Photo 1.JPG").write_bytes(encode_image(picture(320, 240)))
        (self.folder / "clip.mp4").write_bytes(mp4_clip(128, 96, 60))
        (self.folder / "notes.txt").write_text("not media")
        flags = [
            "--folder",
            self.folder,
            "--setting",
            "exact",
            "--rounds",
            2,
            "--concurrency",
            2,
            "--log-level-http",
            "error",
        ]
        done = run_python(BENCHMARK, "serve", *flags, "--json", self.folder / "out.json", env=QUICK_BOOT)
        self.assertEqual(done.returncode, 0, done.stderr[-4000:])
        results = Results.load(self.folder / "out.json")
        self.assertLessEqual(
            {"TTFT P99", "TPOT", "ITL", "requests", "output tokens", "tower passes per item"},
            {r.metric for r in results.rows},
        )
        self.assertEqual([entry["largest logprob difference"] for entry in results.agreement], [0])
        self.assertRegex(done.stdout, "stock: used no patch(?s:.*)fastpath: used .*qwen3_vl_layout")

    def start_serving(self, *flags):
        """The running benchmark, and its two servers."""
        command = [sys.executable, BENCHMARK, "serve", "--workload", "image", *flags]
        tool = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        self.addCleanup(lambda: tool.poll() is None and tool.terminate())
        while len(servers := [c for c in tool.children() if "--model-path" in c.cmdline()]) < 2:
            self.assertIsNone(tool.poll())
            psutil.wait_procs([tool], 0.2)
        return tool, servers

    def test_a_failed_boot_shows_the_last_lines_and_leaves_nothing(self):
        tool, servers = self.start_serving("--no-such-flag")
        self.assertRegex(tool.communicate(timeout=300)[1], "did not start(?s:.*)--no-such-flag")
        self.assertEqual((tool.returncode, [server.is_running() for server in servers]), (1, [False, False]))

    def test_ctrl_c_leaves_nothing(self):
        tool, servers = self.start_serving()
        tool.send_signal(signal.SIGINT)
        self.assertIn("interrupted", tool.communicate(timeout=120)[1])
        self.assertEqual(
            (tool.returncode, [server.is_running() for server in servers]), (130, [False, False])
        )
