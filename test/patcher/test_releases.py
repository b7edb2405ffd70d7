"""The guards and tools/check_release.py, on changed copies of the installed SGLang."""

import copy
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import tempfile
import unittest
from pathlib import Path

import pytest
from parameterized import parameterized

from releases import recording
from releases.trees import DIGESTS, folders_of, locate
from sglang_vl_fastpath.catalog import PATCHES, RECORDS
from sglang_vl_fastpath.patcher import matching
from support import needs_sglang, run_python

TOOL = Path(__file__).parents[2] / "tools/check_release.py"
RECORDED = matching.load(DIGESTS)
RMS_NORMS = {"qwen2_5_vl_norm", "glm4v_norm"}
ROUNDING = {patch.name for patch in PATCHES if patch.kind == "rounding"} - {"triton"}
MEDIA = {"qwen_processor", "glm_processor"}


def link_or_copy(source, target):
    if source.endswith(".py"):
        os.symlink(source, target)


@pytest.mark.slow
@needs_sglang
class TestReleases(unittest.TestCase):
    def setUp(self):
        self.installed = Path(importlib.util.find_spec("sglang").origin).parent
        self.copy = Path(self.enterContext(tempfile.TemporaryDirectory()))
        unused = shutil.ignore_patterns("__pycache__", "multimodal_gen", "test", "ops", "configs")
        shutil.copytree(self.installed, self.copy / "sglang", ignore=unused, copy_function=link_or_copy)
        for neighbour in self.installed.parent.glob("transformers*"):
            (self.copy / neighbour.name).symlink_to(neighbour)
        self.write(self.copy / "sglang/__init__.py", "raise RuntimeError('it must not be imported')")
        self.trees = locate(str(self.copy), "0.0.0.dev0")

    def write(self, file, text):
        file.unlink()  # it is a link to the installed one
        file.write_text(text)

    def rename(self, old, new, files="**/*.py"):
        for file in (self.copy / "sglang").glob(files):
            if old in (text := file.read_text()):
                self.write(file, re.sub(rf"\b{re.escape(old)}", new, text))

    def traits(self, recorded=RECORDED):
        """For each patch, its traits or why it is skipped."""
        found = {}
        for patch in RECORDS:
            try:
                found[patch.name] = matching.match(patch, folders_of(self.trees), recorded)
            except matching.Mismatch as mismatch:
                found[patch.name] = str(mismatch)
        return found

    def record(self):
        digests = RECORDED["sglang"][importlib.metadata.version("sglang")]["digests"]
        absent = [target for target, digest in digests.items() if not digest]
        return recording.add(copy.deepcopy(RECORDED), self.trees, RECORDS, absent)

    def test_a_changed_tree(self):
        tool = [TOOL, self.copy, "--against", self.installed]
        self.assertEqual(run_python(*tool).returncode, 0)

        self.rename("emb.cos(), emb.sin()", "emb.sin(), emb.cos()", "srt/models/qwen2_vl.py")
        done = run_python(*tool)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn("changed: sglang.srt.models.qwen2_vl:Qwen2VisionTransformer.forward", done.stdout)
        self.assertRegex(done.stdout, r"\n\+ +position_embeddings = \(emb.sin\(\), emb.cos\(\)\)")

        path = os.pathsep.join([str(self.copy), os.environ.get("PYTHONPATH", "")])
        shown = run_python(
            "-m", "sglang_vl_fastpath", "status", env={"PYTHONPATH": path}, cwd=self.copy
        ).stdout
        self.assertRegex(shown, r"qwen2_vl_layout +skipped .*\n.*compared with sglang")
        self.assertRegex(shown, r"qwen2_vl_norm +skipped")
        self.assertRegex(shown, r"glm4v_layout +applies")

        replayed = run_python(TOOL, self.installed, self.copy, "--replay").stdout
        self.assertRegex(replayed, "2 qwen2_vl_layout qwen2_vl_norm\n.*switched off 2 patches")

    @parameterized.expand(
        [
            ("_oot_forward_registry", RMS_NORMS),
            ("cancel_proxy", MEDIA),
            ("CudaIpcTensorTransportProxy", MEDIA),
            ("rl_on_policy_target", ROUNDING | {"decode_mrope"}),
            ("_tc_kwargs", MEDIA),
            ("release_mm_inputs_on_abort", {"embedding"}),
            ("_postprocess_mm_items_before_transport", MEDIA),
        ]
    )
    def test_a_private_name_that_is_renamed_skips_its_readers(self, name, readers):
        self.rename(name, "renamed")
        skipped = {patch for patch, found in self.traits().items() if isinstance(found, str)}
        self.assertLessEqual(readers, skipped)
        self.assertNotIn("cu_seqlens", skipped)

    def test_an_import_for_types_alone_is_no_name(self):
        line = re.search(
            r"from \S+ import MultimodalDataItem",
            (self.installed / "srt/managers/mm_schedule.py").read_text(),
        )
        self.rename(line[0], f"if TYPE_CHECKING: {line[0]}", "srt/managers/mm_schedule.py")
        self.assertIn("MultimodalDataItem is missing", self.traits()["pad_tokens"])

    def test_a_source_builds_version_does_not_choose_the_behaviour(self):
        before = self.traits()
        self.assertIn("attention_spans_video", before["qwen2_5_vl_layout"])
        recorded = self.record()
        self.assertEqual(self.traits(recorded), before)
        recorded["sglang"] = {"0.0.0.dev0": recorded["sglang"]["0.0.0.dev0"]}
        self.assertEqual(self.traits(json.loads(json.dumps(recorded))), before)

    def test_recording_refuses_a_target_that_has_gone(self):
        self.rename("permute_inv", "invert")
        with self.assertRaisesRegex(recording.Refused, "gone(?s:.*)permute_inv"):
            self.record()
