"""A whole run of `verify` on a CPU."""

import importlib.metadata

from sglang_vl_fastpath.catalog import PATCHES

EVERYTHING = "on,+triton,+tower_graph,+fixes"


def assert_every_patch_is_checked(case, done):
    case.assertEqual(done.returncode, 0, done.stdout + done.stderr)
    fixes = sum(patch.kind == "fix" for patch in PATCHES)
    case.assertRegex(done.stdout, "tower_graph +not checked: the tower is not on a GPU")
    case.assertIn(f"{len(PATCHES) - fixes - 1} patches agree with stock", done.stdout, done.stderr)
    idle = importlib.metadata.version("sglang").startswith("0.")  # it refuses no long video
    case.assertIn(f"{fixes - idle} fixes give the right result", done.stdout, done.stderr)
