"""Small inputs whose right results are known."""

import builtins
import json
from pathlib import Path
from types import SimpleNamespace

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.testing import parts, prompts
from sglang_vl_fastpath.testing.compare import assert_identical
from support import TestCase, needs_sglang, outcome

CASES = {case["name"]: case for case in json.loads(Path(__file__).with_name("index_cases.json").read_text())}
MROPE = [name for name, case in CASES.items() if case["function"].startswith("get_rope_index")]
LEFT_TO_STOCK = {"qwen25_text_only_batch_two", "qwen2_stray_image_token_first"}


def arguments(case):
    def convert(name, value):
        if name == "hf_config":
            return SimpleNamespace(**value | {"vision_config": SimpleNamespace(**value["vision_config"])})
        kind = case.get("types", {}).get(name, "float32" if name == "second_per_grid_ts" else "int64")
        return (
            torch.tensor(value, dtype=getattr(torch, kind))
            if isinstance(value, list) and kind != "list"
            else value
        )

    return {name: convert(name, value) for name, value in case["args"].items()}


def expected(case):
    if "raises" in case:
        return getattr(builtins, case["raises"])
    values = dict(case["expected"])
    kinds = values.pop("dtypes")
    return tuple(
        v if k == "list" else torch.tensor(v, dtype=getattr(torch, k)) for v, k in zip(values.values(), kinds)
    )


def is_regular(name):
    return name not in LEFT_TO_STOCK and "raises" not in CASES[name]


def vision_window_index(grid_thw, spatial_merge_size, window_size, patch_size):
    window = window_size // spatial_merge_size // patch_size
    layout = ops.vision_layout(grid_thw.tolist(), spatial_merge_size, window=window)
    return layout.window_order.long(), layout.windowed.cu_seqlens.tolist()


OURS = {
    "get_rope_index": ops.get_rope_index,
    "get_rope_index_glm4v": ops.get_rope_index_glm4v,
    "compute_cu_seqlens_from_grid_numpy": lambda grid_thw: (
        ops.compute_cu_seqlens_from_grid_numpy(grid_thw),
    ),
    "vision_window_index": vision_window_index,
    "vision_position_ids": lambda grid_thw, spatial_merge_size: ops.vision_layout(
        grid_thw.tolist(), spatial_merge_size
    ),
}


class TestIndexCases(TestCase):
    @parameterized.expand(CASES)
    def test_op(self, name):
        case, given = CASES[name], arguments(CASES[name])
        declines = name in MROPE and not is_regular(name)
        assert_identical(
            outcome(OURS[case["function"]], **given), ops.IrregularPrompt if declines else expected(case)
        )
        assert_identical(given, arguments(case), "the caller's arguments")

    @parameterized.expand(MROPE)
    @needs_sglang
    def test_patched_sglang(self, name):
        function = prompts.sglang_function(CASES[name]["function"])
        with parts.setting("exact"):
            assert_identical(outcome(function, **arguments(CASES[name])), expected(CASES[name]))
            self.assertEqual(bool(parts.used()), is_regular(name))
