import json
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import gpu_report
from gpu_report import Step

STORED = Path(__file__).with_name("results_v1.json")


def steps(results):
    late = f"import shutil, time; shutil.copy({str(STORED)!r}, {str(results)!r}); time.sleep(600)"
    return [
        Step("verify", ["-c", "raise SystemExit('a mismatch')"], 0.5),
        Step("benchmark", ["-c", late], 0.6),
        Step("servers", ["-c", "print('all is well')"], 60),
    ]


class TestGpuReport(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch("sys.argv", ["", "--out", str(self.folder), "--minutes", "0.5"]))

    def test_it_goes_on_past_a_failure_and_a_late_step(self):
        with (
            mock.patch.object(gpu_report, "steps", steps),
            mock.patch(
                "sglang_vl_fastpath.commands.bench.results._hardware",
                return_value=json.loads(STORED.read_text())["hardware"] | {"gpu": "A"},
            ),
            mock.patch.object(gpu_report, "sglang_environment", return_value={}),
        ):
            self.assertEqual(gpu_report.main(), 1)
        stored = json.loads((self.folder / "gpu-report.json").read_text())
        self.assertEqual([step["outcome"] for step in stored["steps"]], ["failed", "out of time", "passed"])
        self.assertTrue(stored["benchmark"]["rows"])
        self.assertRegex(
            (self.folder / "gpu-report.md").read_text(), "TTFT median(?s:.*)a mismatch(?s:.*)all is well"
        )

    def test_without_a_gpu(self):
        with self.assertRaises(SystemExit) as stopped:
            gpu_report.main()
        self.assertEqual(stopped.exception.code, 2)
