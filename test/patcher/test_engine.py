"""The mechanism knows no model, so these tests give it a small package of their own to patch."""

import functools
import importlib
import json
import sys
import tempfile
import unittest
import uuid
from pathlib import Path

from sglang_vl_fastpath.patcher import source
from sglang_vl_fastpath.patcher.engine import Engine
from sglang_vl_fastpath.patcher.records import Patch

CORE = '''
def helper(x):
    return x + 1

def function(x):
    """Documented."""
    return helper(x)

class Base:
    def inherited(self):
        return 10

class Model(Base):
    def method(self):
        return 20
'''
ADAPTERS = """
def negate(site, *args):
    if not site.patch.ready():
        return site.original(*args)
    site.patch.ran()
    return -site.original(*args)
"""


def hooked(function):
    return functools.wraps(function)(lambda *args: function(*args) * 100)


class TestEngine(unittest.TestCase):
    def setUp(self):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.name = name = f"host_{uuid.uuid4().hex}"
        self.folder = root / name
        self.folder.mkdir()
        for module, text in {"__init__": "", "core": CORE, "adapters": ADAPTERS}.items():
            (self.folder / f"{module}.py").write_text(text)
        (self.folder / "user.py").write_text(f"from {name}.core import function as renamed")
        sys.path.insert(0, str(root))
        self.addCleanup(sys.path.remove, str(root))

        targets = [f"{name}.core:{target}" for target in ("function", "Model.method", "Model.inherited")]
        patch = Patch("negate", "exact", "", "", "", (f"{name}.core",), takes_over=(f"{name}.core:helper",))
        patch = patch._replace(replaces=dict.fromkeys(targets, f"{name}.adapters:negate"))
        extra = Patch("extra", "rounding", "", "", "", patch.modules, needs="negate")
        digests = {target: source.digest(self.folder, target) for target in patch.targets}
        (root / "digests.json").write_text(json.dumps({name: {"1.0": digests}}))
        self.engine = Engine([patch, extra], str(root / "digests.json"), lambda: None)

    def load(self, module="core"):
        return importlib.import_module(f"{self.name}.{module}")

    def results(self):
        core = self.load()
        return [
            core.function(1),
            self.load("user").renamed(1),
            core.Model().method(),
            core.Model().inherited(),
        ]

    def states(self):
        return [row.state for row in self.engine.status()]

    def edit(self, old, new):
        (self.folder / "core.py").write_text(CORE.replace(old, new))

    def assert_skipped(self, reason):
        with self.assertLogs("sglang_vl_fastpath", "WARNING") as logs:
            self.engine.apply("on")
            core = self.load() if (self.folder / "core.py").exists() else None
        self.assertRegex(logs.output[0], reason)
        self.assertEqual(self.states(), ["skipped", "skipped"])
        self.assertTrue(core is None or core.Model().inherited() == 10, "all of a patch or none of it")

    def test_before_the_import(self):
        self.engine.apply("on")
        self.assertEqual((self.states(), self.name in sys.modules), (["pending", "pending"], False))
        with self.assertLogs("sglang_vl_fastpath", "INFO") as logs:
            self.assertEqual(self.results(), [-2, -2, -20, -10])
        self.assertIn("patched negate, extra", logs.output[0])
        self.assertEqual((self.states(), self.engine.status()[0].calls), (["applied", "applied"], 4))
        self.engine.apply("off")
        self.assertEqual(self.results(), [2, 2, 20, 10])

    def test_after_the_import_and_back_to_the_very_objects(self):
        owners = [self.load(), self.load("user"), self.load().Model]
        before = [dict(vars(owner)) for owner in owners]
        for _ in range(2):
            self.engine.apply("on")
            self.engine.apply("on")
            kept = self.load().function
            self.assertEqual(self.results(), [-2, -2, -20, -10])
            self.engine.apply("off")
            self.engine.apply("off")
            self.assertEqual([dict(vars(owner)) for owner in owners], before)
            self.assertEqual(kept(1), 2)

    def test_reverted_before_the_import(self):
        self.engine.apply("on")
        self.engine.apply("off")
        self.assertEqual(self.results(), [2, 2, 20, 10])

    def test_a_bad_setting_changes_nothing(self):
        self.assertRaises(ValueError, self.engine.apply, "on,+nothing")
        self.assertEqual((self.results(), self.states()), ([2, 2, 20, 10], ["off", "off"]))

    def test_comments_docstrings_and_annotations_do_not_count(self):
        self.edit(
            'function(x):\n    """Documented."""',
            'function(\n    x: int,\n) -> int:\n    """Other."""  # too',
        )
        self.engine.apply("on")
        self.assertEqual(self.results(), [-2, -2, -20, -10])

    def test_a_changed_target(self):
        self.edit("return 20", "return 21")
        self.assert_skipped("Model.method differs. Upgrade")

    def test_a_changed_helper(self):
        self.edit("x + 1", "x + 2")
        self.assert_skipped("helper differs")

    def test_a_missing_target(self):
        self.edit("def method", "def other")
        self.assert_skipped("Model.method is missing")

    def test_a_missing_module_is_not_waited_for_in_silence(self):
        (self.folder / "core.py").unlink()
        self.assert_skipped("has no .*core")

    def test_a_broken_adapter_does_not_break_the_import(self):
        (self.folder / "adapters.py").write_text("1 / 0")
        self.assert_skipped("ZeroDivisionError")

    def test_someone_elses_patch_is_already_there(self):
        self.load().Model.method = hooked(self.load().Model.method)
        self.assert_skipped("someone else has already patched Model.method")
        self.assertEqual(self.load().Model().method(), 2000)

    def test_a_later_hook_on_a_target_keeps_working_through_revert(self):
        core = self.load()
        self.engine.apply("on")
        core.Model.method, core.Base.inherited = hooked(core.Model.method), hooked(core.Base.inherited)
        self.assertEqual(self.results()[2:], [-2000, -1000])
        self.engine.apply("off")
        self.assertEqual(self.results()[2:], [2000, 1000])

    def test_a_later_hook_on_a_helper_is_not_bypassed(self):
        core = self.load()
        self.engine.apply("on")
        core.helper = hooked(core.helper)
        self.assertEqual(core.function(1), 200)
