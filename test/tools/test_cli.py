import json
import sys
import time
import unittest
from pathlib import Path

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.testing import parts
from support import run_python
from support.cards import pretending
from support.servers import QUICK_BOOT
from support.verify import EVERYTHING, assert_every_patch_is_checked

# Rotary tables with rows and columns swapped, cu_seqlens off by one, and no watch for a disconnect
WRONG_PATCHES = """
import sys
from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops import geometry
from sglang_vl_fastpath.processor.inputs import disconnects
from sglang_vl_fastpath.commands.verify import __main__ as verify

coordinates, cu_seqlens = geometry.coordinates, ops.compute_cu_seqlens_from_grid_numpy
geometry.coordinates = lambda *shape: coordinates(*shape)[:, ::-1].copy()
ops.compute_cu_seqlens_from_grid_numpy = lambda grid: cu_seqlens(grid) + 1
disconnects.while_connected = lambda request, work: work
sys.exit(verify.main("off,+cu_seqlens,+qwen2_vl_layout,+qwen2_vl_norm,+qwen_mrope,+disconnects,+glm_media"))
"""


# `status`, as if an upgrade had changed one function
AFTER_AN_UPGRADE = """
import sys
from sglang_vl_fastpath import commands
from sglang_vl_fastpath.patcher import source
digest = source.digest
source.digest = lambda folder, target: "new" if "index_glm4v" in target else digest(folder, target)
sys.exit(commands.main(["status", *sys.argv[1:]]))
"""


def cli(*arguments, setting=None, env=None):
    return run_python("-m", "sglang_vl_fastpath", *arguments, setting=setting, env=QUICK_BOOT | (env or {}))


class TestStatus(unittest.TestCase):
    def test_json(self):
        report = json.loads(cli("status", "--json", setting="exact,-glm_mrope").stdout)
        rows = {row.pop("name"): row for row in report["patches"]}
        self.assertEqual(list(rows), [patch.name for patch in PATCHES])
        self.assertEqual(
            rows["qwen2_vl_layout"], {"state": "applies", "reason": "", "kind": "exact", "models": "Qwen2-VL"}
        )
        self.assertEqual(rows["glm_mrope"]["reason"], "switched off with -glm_mrope")
        self.assertEqual(rows["glm4v_norm"]["state"], "off")
        self.assertRegex(report["versions"]["sglang"], r"^\d")
        self.assertEqual(list(report), ["versions", "setting", "videos", "patches"])

    @parameterized.expand(
        [
            (
                None,
                "",
                "`sglang serve` would patch nothing, because SGLANG_VL_FASTPATH is not set; `import .* apply",
            ),
            ("on", "other", "`sglang serve` would patch nothing, because SGLANG_PLUGINS leaves out"),
            ("on", "other, sglang_vl_fastpath", r"`sglang serve` and `import \w+` would apply (\d+) of \1 "),
            ("off", "", r"`sglang serve` and `import \w+` would patch nothing"),
        ]
    )
    def test_the_first_line_says_what_each_way_of_starting_does(self, setting, plugins, expected):
        done = cli("status", "--strict", setting=setting, env={"SGLANG_PLUGINS": plugins})
        self.assertEqual(done.returncode, int(plugins == "other"), done.stderr)
        self.assertRegex(done.stdout.splitlines()[0], f"^{expected}")

    @parameterized.expand(
        [
            ("on", [], 0, "^$"),
            ("on,strict", [], 0, "^$"),
            ("on", ["--strict", "--json"], 1, "glm_mrope would be skipped"),
            ("on,-glm_mrope", ["--strict"], 0, "^$"),
            ("on", ["--strict", "--require", "qwen_mrope,media_cache"], 0, "^$"),
            ("on,-fixes", ["--require", "qwen_mrope,video_time"], 1, "video_time would be off"),
            ("on,-qwen_media", ["--require", "media_cache"], 0, "^$"),
            ("on,-qwen_media", ["--require", "disconnects"], 1, "not for Qwen2-VL.*needs qwen_media"),
            ("on", ["--require", "qwen"], 2, "no patch is named 'qwen'"),
        ]
    )
    def test_gating_a_build(self, setting, flags, code, message):
        done = run_python("-c", AFTER_AN_UPGRADE, *flags, setting=setting)
        self.assertEqual(done.returncode, code, done.stderr)
        self.assertRegex(done.stderr, message)
        self.assertEqual("refuse to start" in done.stdout.partition("\n")[0], "strict" in setting)

    @parameterized.expand([("onn", "unknown word 'onn'"), ("on,exact", "give one mode")])
    def test_a_wrong_setting_is_named_in_one_line(self, setting, cause):
        done = run_python(Path(sys.executable).with_name("sglang-vl-fastpath"), "status", setting=setting)
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertRegex(done.stderr, rf"^sglang-vl-fastpath: SGLANG_VL_FASTPATH: {cause}.*\n$")

    def test_for_one_model(self):
        model = parts.checkpoint("glm_ocr", weights=False)
        done = cli(
            "status", "--json", "--model-path", model, "--require", "disconnects", setting="on,-qwen_media"
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        rows = {row["name"]: (row["state"], row["reason"]) for row in json.loads(done.stdout)["patches"]}
        self.assertEqual([rows[name][0] for name in ("glm_ocr_layout", "media_cache")], ["applies"] * 2)
        self.assertEqual(rows["qwen2_vl_layout"], ("off", "it is for Qwen2-VL"))


class TestVerify(unittest.TestCase):
    @pytest.mark.rare
    def test_for_one_model(self):
        start = time.monotonic()
        done = cli("verify", "--model-path", parts.checkpoint("qwen3_5", weights=False), setting="on")
        print(f"verify took {time.monotonic() - start:.0f} s")
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertNotRegex(done.stderr, "glm|qwen2_5|cannot run")
        self.assertRegex(done.stdout, r"qwen3_vl_layout +ok(?s:.*)glm4v_layout +off: it is for GLM")
        self.assertNotIn("not checked", done.stdout)

    @pytest.mark.rare
    @pytest.mark.also_on("older_sglang_rarely")
    @pytest.mark.older_sglang_only  # on the newest, the packaging test runs all of `verify`
    def test_every_patch_is_checked(self):
        assert_every_patch_is_checked(self, cli("verify", setting=EVERYTHING))

    @pytest.mark.rare
    def test_on_a_pretend_h100(self):
        done = run_python(
            "-m",
            "sglang_vl_fastpath",
            "verify",
            setting="on,+triton,+tower_graph,+fixes,strict",
            env=pretending("h100"),
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertNotIn("cannot run here", done.stderr)
        self.assertRegex(done.stderr, "checking qwen3_vl video as H.264")
        self.assertRegex(done.stdout, r"device: H100(?s:.*)triton +ok\ntower_graph +ok(?s:.*)qwen_media +ok")

    @pytest.mark.rare
    def test_wrong_patches_are_caught(self):
        done = run_python("-c", WRONG_PATCHES, setting="off", env=QUICK_BOOT)
        self.assertEqual(done.returncode, 1, done.stderr)
        for line in (
            "cu_seqlens +MISMATCH",
            "qwen2_vl_layout +MISMATCH",
            "disconnects +MISMATCH",
            "qwen_mrope +ok",
        ):
            self.assertRegex(done.stdout, line)

    @parameterized.expand([("off", {}), ("on", {"SGLANG_PLATFORM": "not_installed"})])
    def test_nothing_to_check(self, setting, env):
        done = cli("verify", setting=setting, env=env)
        self.assertEqual((done.returncode, "Nothing could be checked" in done.stdout), (2, True))
