import tempfile
import unittest
from collections import Counter
from pathlib import Path

import pytest

import sglang_vl_fastpath
from sglang_vl_fastpath.catalog import RECORDS
from sglang_vl_fastpath.catalog.reports import REPORTS
from sglang_vl_fastpath.patcher import interfaces, matching, source
from sglang_vl_fastpath.processor.hooks.fixes import CARRIERS, FIX_PATCHES
from sglang_vl_fastpath.processor.hooks.patches import PROCESSOR_PATCHES
from support import needs_sglang

ROOT = Path(__file__).parents[2]
RECORDED = matching.load(ROOT / "sglang_vl_fastpath/catalog/digests.json")
# Syntax whose tree differs between Python versions
SAMPLE = """
class Sample:
    async def method(self, a, /, b: int = 0, *c, d=None):
        print(f"{a!r:>{b}} é {d:.2f}" "joined" f"{c=}", u"x", b"y", [v async for v in a])
"""


@pytest.mark.also_on("older_sglang")
class TestDigests(unittest.TestCase):
    def test_the_digests_follow_the_records(self):
        for package, releases in RECORDED.items():
            targets = {t for patch in RECORDS for t in patch.hook.digested if t.startswith(f"{package}.")}
            self.assertEqual(set().union(*(release["digests"] for release in releases.values())), targets)
            self.assertEqual(list(releases.values())[-1]["digests"].keys(), targets)

    def test_all_that_is_wrapped_has_a_protocol(self):
        for patch in RECORDS:
            declared = {name for protocol in patch.hook.reads for name in interfaces.describe(protocol)[2]}
            wrapped = {target.replace(":", ".").rpartition(".")[2] for target in patch.hook.wraps}
            optional = {"end_weight_update", "plugin_weight_update"}  # which not every release has
            self.assertLessEqual(
                wrapped, declared | optional | {"__init__", "__getitem__", "_apply"}, patch.name
            )

    def test_each_of_sglangs_functions_has_one_wrapper(self):
        targets = [
            target for patch in (*RECORDS, *REPORTS) for target in (*patch.hook.replaces, *patch.hook.wraps)
        ]
        self.assertEqual([target for target, count in Counter(targets).items() if count > 1], [])

    def test_the_processor_depends_on_no_digest(self):
        digested = [
            patch.name for patch in (*PROCESSOR_PATCHES, *FIX_PATCHES, *CARRIERS) if patch.hook.digested
        ]
        self.assertEqual(digested, [])

    def test_every_protocol_with_a_home_is_checked_by_some_patch(self):
        named = [name for p in (*RECORDS, *REPORTS) for name in p.hook.reads]
        checked = {name.partition("@")[0].partition(":")[2] for name in named}
        homed = {
            protocol.__name__ for protocol in interfaces._homes if protocol.__module__.endswith(".upstream")
        }
        self.assertEqual(homed, checked)

    def test_the_same_on_every_python(self):
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "m.py").write_text(SAMPLE, encoding="utf-8")
            self.assertEqual(source.digest(Path(folder), "p.m:Sample"), "487d7529284d2089")

    @needs_sglang
    def test_every_patch_applies_to_the_installed_sglang(self):
        sglang_vl_fastpath.apply("on,+triton,+tower_graph,+fixes")
        self.addCleanup(sglang_vl_fastpath.revert)
        self.assertEqual([row for row in sglang_vl_fastpath._engine.forecast() if row.state != "applies"], [])
