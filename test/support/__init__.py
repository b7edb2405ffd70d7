"""Shared by the tests."""

import importlib.util
import os
import statistics
import subprocess
import sys
import time
import unittest

import pytest
import torch

from sglang_vl_fastpath.testing import parts

HAS_SGLANG = importlib.util.find_spec("sglang") is not None
DEVICES = ["cpu", "cuda"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

if HAS_SGLANG:
    parts.prepare_imports()
elif os.environ.get("FASTPATH_TESTS_NEED_SGLANG"):
    raise RuntimeError("SGLang is not installed, and this run must not skip the comparisons with it")

needs_gpu = unittest.skipUnless(torch.cuda.is_available(), "needs a CUDA GPU")


def needs_sglang(test):
    skip = unittest.skipUnless(HAS_SGLANG, "compares with SGLang, which is not installed")
    return skip(pytest.mark.sglang(test))


class TestCase(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.enterContext(torch.no_grad())

    def need(self, device):
        if device == "cuda" and not torch.cuda.is_available():
            self.skipTest("needs a CUDA GPU")


def outcome(function, *args, **kwargs):
    """The result, or the type of the error."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)


def report_times(label, baseline, ours, rounds=7):
    """Prints the ratio and its spread, from interleaved rounds. Never fails on the clock."""

    def seconds(function):
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    pairs = [(seconds(baseline), seconds(ours)) for _ in range(rounds + 1)][1:]
    ratios = [theirs / own for theirs, own in pairs]
    theirs, own = (statistics.median(side) * 1e3 for side in zip(*pairs))
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    print(f"{label}: plain {theirs:.3f} ms, ours {own:.3f} ms, {statistics.median(ratios):.1f}x ({spread})")


def run_python(*arguments, setting=None, env=None, python=sys.executable, timeout=600, **options):
    env = os.environ | (env or {})
    env.pop("SGLANG_VL_FASTPATH", None)
    if setting is not None:
        env["SGLANG_VL_FASTPATH"] = setting
    command = [str(python), *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)
