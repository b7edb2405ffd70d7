"""What importing the package does, each time in a new process."""

import importlib.util
import inspect
import unittest
from pathlib import Path

import pytest
from parameterized import parameterized

import sglang_vl_fastpath
from sglang_vl_fastpath.catalog import PATCHES
from support import needs_sglang, run_python

ROOT = Path(sglang_vl_fastpath.__file__).parents[1]
# No main module to import again, and no plugin: only the package's own way reaches these processes.
GRANDCHILD = """
import multiprocessing, sys, sglang_vl_fastpath
{change}
report = '''
import sys
module = sys.modules.get("sglang_vl_fastpath")
print("off:", module and sum(row.state == "off" for row in module.status()))
'''
spawn = '''
import multiprocessing
process = multiprocessing.get_context("spawn").Process(target=exec, args=({{!r}}, dict()))
process.start()
process.join()
'''
exec(spawn.format(spawn.format(report)))
"""
ANOTHER_PLUGIN = """
import torch, sglang_vl_fastpath
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
name = "compute_cu_seqlens_from_grid_numpy"
HookRegistry.register(f"sglang.srt.models.utils.{name}", lambda result, grid: result + 1, HookType.AFTER)
HookRegistry.apply_hooks()
from sglang.srt.models import qwen2_vl
for step in range(2):
    print(getattr(qwen2_vl, name)(torch.tensor([[2, 2, 2]])).tolist(), sglang_vl_fastpath.status()[0].calls)
    sglang_vl_fastpath.revert()
"""


class TestImport(unittest.TestCase):
    def test_it_loads_nothing_heavy(self):
        code = (
            "import sys, time; start = time.perf_counter(); import sglang_vl_fastpath; "
            "print(f'{(time.perf_counter() - start) * 1e3:.0f} ms', file=sys.stderr); "
            "print({'torch', 'sglang', 'numpy', 'numba', 'wrapt', 'asyncio'} & set(sys.modules))"
        )
        done = run_python("-c", code)
        print("import:", done.stderr)
        self.assertEqual(done.stdout.strip(), "set()")

    def test_the_ops_do_not_load_sglang(self):
        done = run_python("-c", "import sys, sglang_vl_fastpath.ops; print('sglang' in sys.modules)")
        self.assertEqual(done.stdout.strip(), "False")

    def test_an_unknown_word(self):
        done = run_python("-c", "import sglang_vl_fastpath", setting="fast")
        self.assertEqual(done.returncode, 1)
        self.assertIn("ValueError: SGLANG_VL_FASTPATH: unknown word 'fast'", done.stderr)

    def test_without_sglang(self):
        bare = ["-S", "-m", "sglang_vl_fastpath"]  # -S hides site-packages
        shown, verified = (run_python(*bare, command, cwd=ROOT) for command in ("status", "verify"))
        self.assertRegex(shown.stderr, r"\[pid \d+\] WARNING: skipped every patch: sglang is not installed")
        self.assertEqual((shown.returncode, verified.returncode), (0, 2))

    @parameterized.expand(
        [(None, False), ("", False), (" Off ", False), ("0", False), ("on", True), ("off,+cu_seqlens", True)]
    )
    def test_the_plugin_reads_the_variable_first(self, setting, imports):
        code = (
            "import sys; from importlib.metadata import entry_points; "
            "entry_points(group='sglang.srt.plugins')['sglang_vl_fastpath'].load()(); "
            "print('sglang_vl_fastpath' in sys.modules)"
        )
        self.assertEqual(run_python("-c", code, setting=setting).stdout.strip(), str(imports))

    @parameterized.expand(
        [
            ("", "2"),
            ("sglang_vl_fastpath.apply('on,+triton,+tower_graph,+fixes')", "0"),
            ("sglang_vl_fastpath.revert()", str(len(PATCHES))),
        ]
    )
    def test_spawned_processes_follow_their_parent(self, change, switched_off):
        done = run_python("-c", GRANDCHILD.format(change=change))
        self.assertEqual(done.stdout.strip(), f"off: {switched_off}", done.stderr)

    @needs_sglang
    @pytest.mark.slow
    def test_strict_stops_only_where_it_could_not_be_enforced(self):
        code = (
            "from sglang.srt.managers import tokenizer_manager as module; "
            "module.TokenizerManager.__init__ = lambda self: None; import sglang_vl_fastpath as package; "
            "print('around a hook'); package.revert(); del module.TokenizerManager; package.apply()"
        )
        done = run_python("-c", code, setting="strict")
        self.assertEqual((done.returncode, done.stdout.strip()), (1, "around a hook"), done.stderr)
        self.assertRegex(done.stderr, "strict refuses to start(?s:.*)the http process's report")

    @needs_sglang
    @pytest.mark.slow
    def test_another_plugins_hook_on_a_target_keeps_working(self):
        done = run_python("-c", ANOTHER_PLUGIN)
        self.assertEqual(done.stdout.splitlines()[-2:], ["[1, 5, 9] 1", "[1, 5, 9] 0"], done.stderr[-2000:])


@needs_sglang
class TestSglang(unittest.TestCase):
    def test_names_imported_with_from_are_rebound_and_restored(self):

        users = {
            "models.qwen2_vl": "compute_cu_seqlens_from_grid_numpy",
            "models.qwen3_vl": "compute_cu_seqlens_from_grid_numpy",
            "models.glm_image_vl": "compute_cu_seqlens_from_grid_numpy",
        }
        if importlib.util.find_spec("sglang.srt.multimodal.mrope_rope_index"):  # from 1.0 on
            users["multimodal.token_space_mm_process.models.qwen_vl"] = "get_rope_index"
        for module in {patch.module for patch in PATCHES}:
            importlib.import_module(module)

        def bound():
            return [
                getattr(importlib.import_module(f"sglang.srt.{module}"), name)
                for module, name in users.items()
            ]

        stock = bound()
        sglang_vl_fastpath.apply("on,+triton,+tower_graph,+fixes")
        self.addCleanup(sglang_vl_fastpath.revert)
        self.assertEqual({row.state for row in sglang_vl_fastpath.status()}, {"applied"})
        self.assertEqual([inspect.unwrap(function) for function in bound()], stock)
        self.assertFalse(set(bound()) & set(stock))
        sglang_vl_fastpath.revert()
        self.assertEqual(bound(), stock)
