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
_COSINE_BOUND = 0.012  # of rounding a small angle and its cosine to bfloat16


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


def rotary_angles(patched: Patched) -> None:
    """What reaches attention for a strip as long as an A4 page at 300 dpi, against float32."""
    if not patched.selects("rotary_angles"):
        return
    strip = [(1, 2, 250)]
    expected = cosines(in_float32("qwen2_5_vl", **_width("qwen2_5_vl")), strip)
    with patched("-tower_graph", fix="rotary_angles"):
        found = cosines(_build("qwen2_5_vl"), strip)
        patched_it = "rotary_angles" in parts.used()
    if patched_it and (error := float((found - expected).abs().max())) > _COSINE_BOUND:
        raise AssertionError(f"a cosine is off by {error:.3g}")


def cosines(tower: Any, grid: list[tuple[int, int, int]]) -> torch.Tensor:
    seen = []
    with tower.blocks[0].attn.register_forward_pre_hook(
        lambda _, args, named: seen.append(named["position_embeddings"][0]), with_kwargs=True
    ):
        tower(*parts.tower_inputs(tower, grid))
    return seen[0].float()


def aligned_corners(patched: Patched) -> None:
    """The positions that ViT graph mode adds, against those of the eager path."""
    if not patched.selects("aligned_corners"):
        return
    tower = in_float32("qwen3_vl")
    with patched(fix="aligned_corners"):
        found = tower.fast_pos_embed_interpolate(torch.tensor(GRID))
        patched_it = "aligned_corners" in parts.used()
    if patched_it:
        torch.testing.assert_close(found, tower.fast_pos_embed_interpolate_from_list(GRID), rtol=0, atol=1e-4)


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
