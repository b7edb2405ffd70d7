"""`advise` on the pretend cards, where SGLang's own code resolves the flags."""

import json
import re
import shlex
import unittest

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.commands.advise import RULES, Server
from sglang_vl_fastpath.commands.bench import main, sides
from sglang_vl_fastpath.testing import parts
from support import run_python
from support.cards import pretending

FA3, INTERVAL, DP = "--mm-attention-backend fa3", "--prefill-decode-interval 0", "--mm-enable-dp-encoder"
FIXES, NO_GRAPH = "Add +fixes to SGLANG_VL_FASTPATH", "SGLANG_VIT_ENABLE_CUDA_GRAPH=0"
GRAPH = "--cuda-graph-backend-prefill breakable"
# Several runs in one process, since importing SGLang takes long.
SEVERAL = """
import json, os, sys
from sglang_vl_fastpath.commands import advise
for setting, flags, env in json.load(sys.stdin):
    before = dict(os.environ)
    os.environ.update(env)
    print("RUN", flush=True)
    assert advise.main(setting, flags) == 0
    os.environ.clear()
    os.environ.update(before)
"""
CASES = {
    "h100": [
        ("qwen3_vl", "on,-fixes", "--port 30001 --log-level warning --api-key secret", {}, [INTERVAL, FIXES]),
        (
            "qwen3_vl",
            "on",
            f"{INTERVAL} --mm-feature-transport cpu",
            {"SGLANG_VLM_CACHE_SIZE_MB": "9"},
            [],
        ),
        ("glm4v", "on", "--tp-size 2 --attn-dp-size 2", {}, [GRAPH]),
        ("qwen3_vl_moe", "on", INTERVAL, {}, []),
        (
            "qwen3_vl",
            "on",
            f"{INTERVAL} --mm-preprocess-cache-size-mb 64",
            {},
            ["--mm-preprocess-cache-size-mb 0"],
        ),
        (
            "qwen3_vl",
            "on",
            INTERVAL,
            {"SGLANG_VLM_CACHE_SIZE_MB": "100"},
            ["--mm-feature-transport cuda_ipc"],
        ),
        ("qwen2_5_vl", "on", "--tp-size 2", {"SGLANG_VIT_ENABLE_CUDA_GRAPH": "1"}, [DP, GRAPH, NO_GRAPH]),
        ("glm4v", "on,strict", "", {"SGLANG_VIT_ENABLE_CUDA_GRAPH": "1"}, [GRAPH, NO_GRAPH]),
        ("glm4v", "on,-deep_grey", f"--tp-size 2 {DP} {GRAPH}", {}, []),
        ("glm4v", "off", "--disable-prefill-cuda-graph", {}, []),
        ("qwen2_vl", "on", "--tp-size 2", {}, [GRAPH]),
        (
            "qwen3_vl",
            "on",
            f"{INTERVAL} --enable-token-space-processor",
            {},
            ["Drop --enable-token-space-processor"],
        ),
    ],
    "l40s": [("qwen3_vl", "on", "", {}, [FA3]), ("qwen3_vl", "on", FA3, {}, [])],
    "b200": [("qwen3_vl", "on", "", {}, [])],
    "rocm": [("qwen3_vl", "on", "", {}, [])],
}


def model(family):
    return str(parts.checkpoint(family, weights=False))


def changes(output):
    """The size of /dev/shm is this machine's own, and has a test of its own."""
    return [line for line in re.findall(r"(?m)^\d+\. (.*)", output) if "--shm-size" not in line]


class TestAdvise(unittest.TestCase):
    @parameterized.expand(CASES)
    @pytest.mark.rare
    def test_card(self, card):
        runs = [
            (setting, [model(family), *flags.split()], env) for family, setting, flags, env, _ in CASES[card]
        ]
        done = run_python("-c", SEVERAL, input=json.dumps(runs), setting="off", env=pretending(card))
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])
        self.assertEqual(list(map(changes, done.stdout.split("RUN")[1:])), [case[-1] for case in CASES[card]])
        checks = re.findall(r"Check: +sglang-vl-fastpath bench (.*)", done.stdout)
        self.assertEqual(len(checks), len(re.findall(r"(?m)^\d+\. ", done.stdout)))
        for line in checks:
            args = main.parse_arguments(shlex.split(line))
            first, second = sides.choose(args.baseline, args.setting, [], args.first_flags, args.second_flags)
            self.assertNotEqual(first[1:], second[1:], line)
            self.assertLessEqual(dict(second.env).keys(), dict(first.env).keys(), line)  # no default decides
            self.assertNotRegex(line, "secret|strict")
            self.assertTrue(args.model_path and args.workload)

    def test_a_small_dev_shm(self):
        plain = Server(**dict.fromkeys(Server._fields, 0))
        for size, expected in ((64 << 20, ["docker run --shm-size 16g"]), (16 << 30, [])):
            found = [advice.change for rule in RULES for advice in rule(plain._replace(shm_bytes=size))]
            self.assertEqual(found, expected)

    @pytest.mark.rare
    def test_the_command_without_a_gpu(self):
        done = run_python(
            "-m", "sglang_vl_fastpath", "advise", "--model-path", model("qwen2_5_vl"), setting="exact"
        )
        self.assertEqual((done.returncode, changes(done.stdout)), (0, [FIXES]), done.stderr[-3000:])
        self.assertRegex(done.stdout, "Reason: (?s:.*)video_time(?s:.*)Price:(?s:.*)Evidence:(?s:.*)Check:")
        self.assertNotIn("qwen3_video_size", done.stdout)
        self.assertIn("at least --model-path", run_python("-m", "sglang_vl_fastpath", "advise").stderr)
