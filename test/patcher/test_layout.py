"""The package's own structure: imports run one way, and adapters read no version."""

import ast
import graphlib
import unittest
from pathlib import Path

import sglang_vl_fastpath

ROOT = Path(sglang_vl_fastpath.__file__).parent
PLACES = ("processor", "scheduler", "towers")  # where a request meets us
MAY_IMPORT = {
    "telemetry": {"telemetry"},
    "ops": {"ops"},
    "layers": {"layers", "ops"},
    "patcher": {"patcher", "telemetry"},
    "common": {"common", "ops", "patcher"},
    **{name: {name, "common", "layers", "ops", "patcher", "telemetry"} for name in PLACES},
    "catalog": {"catalog", "common", "patcher", "telemetry", *PLACES},
}
FILES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("*/**/*.py")}


def imported(file):
    """Every dotted name that it imports, for types and inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def own(file):
    return {name.partition(".")[2] for name in imported(file) if name.startswith("sglang_vl_fastpath.")}


class TestLayout(unittest.TestCase):
    def test_imports_run_one_way(self):
        for name, file in FILES.items():
            if allowed := MAY_IMPORT.get(name.partition(".")[0]):
                self.assertLessEqual({other.partition(".")[0] for other in own(file)}, allowed, name)

    def test_state_travels_as_arguments(self):
        for name, file in FILES.items():
            if not name.endswith("hooks.engine"):  # SGLang's Engine has no argument that could carry options
                self.assertNotIn("contextvars", set(imported(file)), name)

    def test_no_folder_reaches_into_the_packages_root(self):
        for name, file in FILES.items():
            if name.partition(".")[0] in MAY_IMPORT:
                plain = [
                    node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Import)
                ]
                self.assertNotIn(
                    "sglang_vl_fastpath", [alias.name for node in plain for alias in node.names], name
                )

    def test_of_the_processor_only_the_hooks_know_the_patcher(self):
        for name, file in FILES.items():
            if name.startswith("processor.") and not name.startswith("processor.hooks."):
                self.assertEqual([other for other in own(file) if other.startswith("patcher")], [], name)
                hooks = {other for other in own(file) if other.startswith("processor.hooks.")}
                self.assertLessEqual({other.split(".")[2] for other in hooks}, {"upstream"}, name)

    def test_no_modules_import_each_other_in_a_circle(self):
        graph = {name: own(file) & FILES.keys() for name, file in FILES.items()}
        self.assertGreater(len(list(graphlib.TopologicalSorter(graph).static_order())), 50)

    def test_sglang_is_reached_through_its_protocols_alone(self):
        for name, file in FILES.items():
            if name.partition(".")[0] in MAY_IMPORT:
                foreign = [other for other in imported(file) if other.partition(".")[0] == "sglang"]
                self.assertEqual(foreign, [], name)
                self.assertNotIn(
                    "importlib.metadata", set(imported(file)), "match by behaviour, not by version"
                )
