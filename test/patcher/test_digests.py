import os
import shutil
import tempfile
import unittest
from pathlib import Path

import sglang_vl_fastpath
from sglang_vl_fastpath.patcher import matching, source
from sglang_vl_fastpath.patches import PATCHES
from support import needs_sglang, run_python

ROOT = Path(__file__).parents[2]
RECORDED = matching.load(ROOT / "sglang_vl_fastpath/patches/digests.json")
# Syntax whose tree differs between Python versions
SAMPLE = """
class Sample:
    async def method(self, a, /, b: int = 0, *c, d=None):
        print(f"{a!r:>{b}} é {d:.2f}" "joined" f"{c=}", u"x", b"y", [v async for v in a])
"""


class TestDigests(unittest.TestCase):
    def test_the_record_follows_the_catalogue(self):
        for package, releases in RECORDED.items():
            targets = {t for patch in PATCHES for t in patch.targets if t.startswith(f"{package}.")}
            self.assertEqual(set().union(*releases.values()), targets)
            self.assertEqual(list(releases.values())[-1].keys(), targets)

    def test_the_same_on_every_python(self):
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "m.py").write_text(SAMPLE, encoding="utf-8")
            self.assertEqual(source.digest(Path(folder), "p.m:Sample"), "487d7529284d2089")

    @needs_sglang
    def test_every_patch_applies_to_the_installed_sglang(self):
        sglang_vl_fastpath.apply("on,+triton")
        self.addCleanup(sglang_vl_fastpath.revert)
        self.assertEqual([row for row in sglang_vl_fastpath._engine.forecast() if row.state != "applies"], [])


@needs_sglang
class TestCheckRelease(unittest.TestCase):
    def test_a_changed_tree(self):
        import sglang

        installed = Path(sglang.__file__).parent
        copy = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for module in {
            t.partition(":")[0] for p in PATCHES for t in (*p.targets, *p.modules) if t.startswith("sglang.")
        }:
            if file := source.module_file(installed, module):
                (target := copy / file.relative_to(installed.parent)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copyfile(file, target)
        for neighbour in installed.parent.glob("transformers*"):
            (copy / neighbour.name).symlink_to(neighbour)
        (copy / "sglang/__init__.py").write_text("raise RuntimeError('it must not be imported')")
        tool = [ROOT / "tools/check_release.py", copy, "--against", installed]
        self.assertEqual(run_python(*tool).returncode, 0)

        changed = copy / "sglang/srt/models/qwen2_vl.py"
        changed.write_text(changed.read_text().replace("emb.cos(), emb.sin()", "emb.sin(), emb.cos()"))
        done = run_python(*tool)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn("changed: sglang.srt.models.qwen2_vl:Qwen2VisionTransformer.forward", done.stdout)
        self.assertRegex(done.stdout, r"\n\+ +position_embeddings = \(emb.sin\(\), emb.cos\(\)\)")

        path = os.pathsep.join([str(copy), os.environ.get("PYTHONPATH", "")])
        shown = run_python("-m", "sglang_vl_fastpath", "status", env={"PYTHONPATH": path}, cwd=copy).stdout
        self.assertRegex(shown, r"qwen2_vl_layout +skipped .*\n.*compared with sglang")
        self.assertRegex(shown, r"qwen2_vl_norm +skipped")
        self.assertRegex(shown, r"glm4v_layout +applies")
