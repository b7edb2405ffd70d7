"""`verify`'s comparisons of the towers with stock. Each raises AssertionError on a mismatch."""

from typing import Any

import torch

import sglang_vl_fastpath
from sglang_vl_fastpath.commands.verify.patched import Patched
from sglang_vl_fastpath.layers.graphs import SIZES
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical, assert_within_rounding
from sglang_vl_fastpath.testing.families import family_named

GRID = [(1, 8, 12), (3, 20, 18), (1, 2, 2), (1, 8, 12)]


def eager(family: str, patched: Patched) -> None:
    stock = _forward(_build(family))
    with patched("-tower_graph"):
        ours = _forward(_build(family))
        is_exact = all(patch.kind == "exact" for patch in sglang_vl_fastpath.status() if patch.calls)
    if is_exact:
        assert_identical(ours, stock)
    else:
        assert_within_rounding(ours, stock, _forward(in_float32(family, **_width(family))))


def replayed(family: str, patched: Patched) -> None:
    if not patched.selects("tower_graph"):
        return
    stock = _forward(_build(family))
    with patched():
        tower = _build(family)
        parts.capture_graphs(tower, SIZES[:3])
        patch = sglang_vl_fastpath._engine.applied("tower_graph")
        problem = patch and patch.unused
        ours = None if problem else _forward(tower)
        tower(*parts.tower_inputs(tower, GRID[::-1], seed=1))  # which must leave the first result alone
    # What the other patches do is the matter of `eager`.
    patched.used = {"tower_graph"} if problem else patched.used & {"tower_graph"}
    if ours is None:
        raise AssertionError(problem)
    if patched.used:
        assert_within_rounding(ours, stock, _forward(in_float32(family, **_width(family))))


def in_float32(family: str, **vision: Any) -> Any:
    """A tower with stock's plain code, since a GPU's attention and norm kernels take no float32."""
    parts.start_ranks()
    parts.publish(mm_attention_backend="sdpa")
    try:
        tower = parts.build_tower(family, torch.float32, **vision)
    finally:
        parts.publish()
    for module in tower.modules():
        if hasattr(module, "forward_native"):
            module._forward_method = module.forward_native
    return tower


def _width(family: str) -> dict[str, Any]:
    """Two heads of 64, which every GPU back end takes."""
    return {family_named(family).width_key: 128}


def _build(family: str) -> Any:
    return parts.build_tower(family, **_width(family))


def _forward(tower: Any) -> torch.Tensor:
    return tower(*parts.tower_inputs(tower, GRID))
