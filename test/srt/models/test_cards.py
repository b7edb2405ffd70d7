"""Runs the GPU tests on each pretend card. SGLang picks its branches on import, so each needs a process."""

import unittest
from pathlib import Path

import pytest

from support import run_python
from support.cards import pretending

TESTS = Path(__file__).parents[2]


class TestCards(unittest.TestCase):
    def check(self, card, *more):
        arguments = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
        chosen = [TESTS / "gpu", "--ignore", TESTS / "gpu/test_servers.py", *more]
        done = run_python(*arguments, *chosen, env=pretending(card), timeout=1500)
        self.assertEqual(done.returncode, 0, done.stdout[-6000:] + done.stderr[-2000:])
        self.assertRegex(done.stdout, r"\n\d+ passed(?!.*skipped)")

    @pytest.mark.slow
    def test_h100(self):
        self.check("h100", TESTS / "srt/ops/test_fused_norms.py")

    @pytest.mark.rare
    @pytest.mark.newest_sglang_only
    def test_b200(self):
        self.check("b200", "-m", "not any_card")

    @pytest.mark.rare
    @pytest.mark.newest_sglang_only
    def test_l40s(self):
        self.check("l40s", "-m", "not any_card")

    @pytest.mark.rare
    @pytest.mark.newest_sglang_only
    def test_rocm(self):
        self.check("rocm", "-m", "not any_card")

    @pytest.mark.rare
    @pytest.mark.newest_sglang_only
    def test_the_cpu_tests_pass_on_a_host_with_a_gpu(self):
        chosen = [TESTS / "srt/models/test_towers.py", "-k", "test_the_same_grids_in_another_order_2"]
        done = run_python(
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            *chosen,
            env=pretending("h100") | {"TORCHDYNAMO_DISABLE": "1"},
        )
        self.assertIn("1 passed", done.stdout, done.stdout[-4000:])
