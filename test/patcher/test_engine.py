"""The mechanism knows no model, so these tests give it a small package of their own to patch."""

import functools
import importlib
import json
import sys
import tempfile
import unittest
import uuid
from pathlib import Path
from unittest import mock

from parameterized import parameterized

from sglang_vl_fastpath.patcher import source
from sglang_vl_fastpath.patcher.engine import Engine
from sglang_vl_fastpath.patcher.records import Hook, Patch, Trait
from sglang_vl_fastpath.telemetry import metrics

CORE = '''
def helper(x):
    return x + 1

def function(x):
    """Documented."""
    return helper(x)

class Base:
    def inherited(self):
        return 10

    def scale(self, factor, unit=None):
        self._factor = factor

class Model(Base):
    def method(self):
        return 20
'''
PROTOCOLS = """
from typing import Protocol
from sglang_vl_fastpath.patcher.interfaces import defined_in

@defined_in()
class Model(Protocol):
    _factor: int
    def scale(self, factor): ...
"""
ADAPTERS = """
def no():
    return False

def negate(site, *args):
    if not site.patch.takes(True):
        return site.original(*args)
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
        core = f"{name}.core"
        hook = Hook(
            takes_over=(f"{core}:helper",),
            replaces=dict.fromkeys(targets, f"{name}.adapters:negate"),
            reads=(f"{name}_protocols:Model@{core}:Model",),
            traits={
                "helps": Trait(f"{core}:function", "helper"),
                "is_old": Trait(f"{core}:function", "x", True),
            },
        )
        self.patch = Patch("negate", "exact", "", "", "", core, hook)
        (root / f"{name}_protocols.py").write_text(PROTOCOLS)
        digests = {target: source.digest(self.folder, target) for target in self.patch.hook.digested}
        self.release = {"patches": ["negate", "extra"], "digests": digests}
        self.record = root / "digests.json"
        self.build()

    def build(self, releases=None, **changes):
        self.record.write_text(json.dumps({self.name: releases or {"1.0": self.release}}))
        extra = Patch("extra", "rounding", "", "", "", self.patch.module, needs=("negate",))
        self.engine = Engine([self.patch._replace(**changes), extra], str(self.record), lambda: None)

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
        with self.assertLogs("sglang_vl_fastpath", "DEBUG") as logs:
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

    @parameterized.expand(
        [
            ("self._factor", "self._ratio", "Model._factor is missing"),
            ("def scale", "def resize", "Model.scale is missing"),
            ("self, factor,", "self, other, factor,", "Model.scale has another signature"),
            ("unit=None", "unit", "Model.scale has another signature"),
            ("def scale", "async def scale", "Model.scale has another signature"),
        ]
    )
    def test_a_name_that_is_only_read_or_called(self, old, new, reason):
        self.edit(old, new)
        self.assert_skipped(reason)

    def test_code_that_is_only_called_may_change(self):
        self.edit(
            "unit=None):\n        self._factor = factor", "unit=None, more=1):\n        self._factor = 2"
        )
        self.engine.apply("on")
        self.assertEqual(self.results(), [-2, -2, -20, -10])

    def test_a_target_that_has_moved_is_followed(self):
        helper = "def helper(x):\n    return x + 1\n"
        (self.folder / "moved.py").write_text(helper)
        self.edit(helper, "from .moved import helper\n")
        self.engine.apply("on")
        self.assertEqual(self.results(), [-2, -2, -20, -10])

    def test_a_probe_that_fails(self):
        self.build(hook=self.patch.hook._replace(probe=f"{self.name}.adapters:no"))
        self.assert_skipped("trial run")

    def test_traits_come_from_the_code(self):
        self.engine.apply("on")
        self.load()
        self.assertEqual(self.engine.applied("negate").traits, {"helps": True, "is_old": False})

    def test_the_advice_names_only_releases_that_the_patch_applies_to(self):
        self.build({"0.9": self.release | {"patches": ["extra"]}, "1.0": self.release})
        self.edit("return 20", "return 21")
        self.assert_skipped(f"install {self.name} 1.0\\.$")

    def test_dependencies_are_declared_and_checked(self):
        for changes in ({"uses": ("etxra",)}, {"needs": ("etxra",)}, {"needs": ("extra",)}):
            self.assertRaisesRegex(ValueError, "depends on", self.build, **changes)
        self.build()
        self.engine.apply("on")
        self.load()
        negate, extra = map(self.engine.applied, ("negate", "extra"))
        self.assertIs(negate.sibling("extra"), extra)
        self.assertRaises(KeyError, negate.sibling, "etxra")
        self.assertRaisesRegex(KeyError, "does not declare", extra.sibling, "negate")

    def test_an_internal_patch_follows_its_users_and_gives_them_its_reason(self):
        self.build(is_internal=True)
        self.engine.apply("off,+extra")
        self.assertEqual((self.results(), self.states()), ([-2, -2, -20, -10], ["applied"]))
        self.engine.apply("on,-extra")
        self.assertEqual(self.results(), [2, 2, 20, 10])
        self.load().Model.method = hooked(self.load().Model.method)
        with self.assertLogs("sglang_vl_fastpath", "WARNING") as logs:
            self.engine.apply("on")
        self.assertEqual(["skipped every patch: someone else" in line for line in logs.output], [True])
        for [row] in (self.engine.status(), self.engine.forecast()):
            self.assertRegex(f"{row.state}: {row.reason}", "^skipped: someone else has already patched")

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
        with mock.patch.object(metrics.STOCK_CALLS, "add") as count:
            self.assertEqual(core.function(1), 200)
        count.assert_called_once_with(1, "negate")
