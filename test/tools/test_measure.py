"""`advise --measure`. The pretend card's times mean nothing, so the choice is tested on given ones."""

import unittest

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.commands.measure import verdict
from sglang_vl_fastpath.commands.measure.sides import STOCK, Level, Side
from sglang_vl_fastpath.testing import parts
from support import run_python
from support.cards import pretending

ON, GRAPH = Level("on", "on", "glm4v_layout"), Level("+tower_graph", "on,+triton,+tower_graph", "tower_graph")
SIDES = [Side(backend, level) for backend in ("triton_attn", "fa3") for level in (STOCK, ON, GRAPH)]
# Smaller images and one round, since each kernel of the pretend card is plain torch on a CPU.
QUICK = """
import sys
from sglang_vl_fastpath.commands import advise
from sglang_vl_fastpath.commands.measure import trial
trial.IMAGES.update({"448x448": (112, 112), "720p": (224, 140), "1080p": (280, 168)})
trial._ROUNDS, trial.SIZES = 1, (64, 160)
advise._SECONDS_TO_MEASURE = 500
{}
sys.exit(advise.main(sys.argv[1], ["--measure", *sys.argv[2:]]))
"""
WRONG_KERNEL = """
from sglang_vl_fastpath.ops.kernels import quick_gelu_triton
quick_gelu_triton.launch = lambda x: None
"""


def model(family):
    return str(parts.checkpoint(family, weights=False))


def on_an_h100(*arguments, before=""):
    return run_python("-c", QUICK.replace("{}", before), *arguments, setting="off", env=pretending("h100"))


@pytest.mark.rare
class TestMeasure(unittest.TestCase):
    def test_every_side_is_checked_and_timed(self):
        done = on_an_h100("on,+fixes,strict", model("qwen2_5_vl"))
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr[-3000:])
        for backend in ("fa3", "triton_attn"):
            for level in ("stock", "on", r"\+triton", r"\+tower_graph"):
                self.assertRegex(done.stdout, rf"\n{backend} +{level} +([\d.]+ \(.*?\) +){{3}}[\d.]+x\n")
        self.assertRegex(done.stdout, r"\nsdpa +\+tower_graph +tower_graph does not run\n")
        self.assertRegex(
            done.stdout, r"\nSGLANG_VL_FASTPATH=on\S*,\+fixes,strict sglang serve --model-path .*\n$"
        )
        self.assertRegex(done.stderr, r"timing .*\d+%")

    def test_a_wrong_side_cannot_win_and_a_sharded_tower_gets_no_graphs(self):
        done = on_an_h100("on", model("qwen2_vl"), "--tp-size", "2", before=WRONG_KERNEL)
        self.assertEqual(done.returncode, 1, done.stdout + done.stderr[-3000:])
        self.assertRegex(done.stdout, r"\nfa3 +\+triton +DIFFERS from stock")
        self.assertNotRegex(done.stdout, r"fa3 +\+tower_graph|=on,\+triton")

    def test_the_command_without_a_gpu(self):
        arguments = ["advise", "--measure", "--model-path", model("glm4v"), "--dtype", "float32"]
        arguments += ["--json-model-override-args", '{"vision_config": {"patch_size": 56}}']  # fewer patches
        done = run_python(
            "-m", "sglang_vl_fastpath", *arguments, setting="exact", env={"TORCHDYNAMO_DISABLE": "1"}
        )
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])
        self.assertRegex(done.stdout, r"448x448(?s:.*)sdpa +exact +\d(?s:.*)SGLANG_VL_FASTPATH=exact")


class TestVerdict(unittest.TestCase):
    @parameterized.expand(
        [
            ([10, 9, 4, 8, 7, 3], {}, 5),
            ([10, 9, 4, 8, 7, 3], {5: "DIFFERS"}, 2),
            ([10, 9, 4, 8, 7, 3.95], {}, 2),  # too little for another back end
            ([10, 10.1, 10, 11, 11, 11], {}, 1),
            ([10, 12, 12, 11, 11, 11], {}, 0),
        ]
    )
    def test_the_plainest_of_the_fastest_wins(self, seconds, problems, expected):
        times = {side: {"a": [value, value, 99], "b": [5 * value]} for side, value in zip(SIDES, seconds)}
        found = verdict.winner(SIDES, times, {SIDES[place]: why for place, why in problems.items()})
        self.assertEqual(found, SIDES[expected])

    @parameterized.expand(
        [
            (1, "on,+triton,-media_cache", [], "on,-media_cache sglang serve --model-path 'a b'"),
            (0, "exact,strict", [], "exact,-glm4v_layout,strict sglang serve --model-path 'a b'"),
            (
                5,
                "off",
                ["--mm-attention-backend=triton_attn", "--api-key", "secret", "--port", "1"],
                "on,+triton,+tower_graph sglang serve --model-path 'a b' --port 1 --mm-attention-backend fa3 "
                '--api-key "${API_KEY:?}"',
            ),
        ]
    )
    def test_the_command_keeps_the_users_other_choices(self, place, setting, flags, expected):
        found = verdict.command(
            SIDES[place], "triton_attn", "glm4v", setting, ["--model-path", "a b", *flags]
        )
        self.assertEqual(found, f"SGLANG_VL_FASTPATH={expected}")
