"""Cases of the compiled kernels, each beside a plain copy of the same bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.commands.bench.peers import PLAIN, STOCK, has_sglang, has_transformers
from sglang_vl_fastpath.commands.bench.timing import FLOOR, OURS, Case, Side
from sglang_vl_fastpath.ops.pixels import allocate
from sglang_vl_fastpath.testing import parts, reference
from sglang_vl_fastpath.testing.compare import distance

DTYPE = torch.bfloat16


def close(ours: Any, baseline: Any) -> None:
    """Within two roundings to bfloat16. The tests hold the exact bounds."""
    for pair in zip(ours, baseline) if isinstance(ours, tuple) else [(ours, baseline)]:
        found = distance(*(tensor.flatten()[: 1 << 24] for tensor in pair))
        if not found < 2**-7:
            raise AssertionError(f"the relative distance is {found:.3g}")


def _random(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE, device=device)


def _add_norm(name: str, rows: int, width: int, device: torch.device) -> Case:
    x, residual = _random(device, rows, width), _random(device, rows, width)
    parameters = [_random(device, width) for _ in range(1 if name == "add_rms_norm" else 2)]
    ours = [x.clone(), residual.clone()]

    def restore() -> None:
        ours[0].copy_(x)
        ours[1].copy_(residual)

    plain = getattr(reference, name)
    # Stock's add-LayerNorm is the plain one.
    sides = {STOCK if has_sglang() else PLAIN: Side(partial(plain, x, residual, *parameters))}
    sides[OURS] = Side(partial(getattr(ops, name), *ours, *parameters))
    if name == "add_rms_norm":
        sides |= _rms_norm_modules(x, residual, parameters[0])
    torch.compiler.reset()
    sides["torch.compile"] = Side(partial(torch.compile(plain, dynamic=False), x, residual, *parameters))
    sides[FLOOR] = Side(restore)
    return Case(name, f"{rows}x{width} bf16", sides, close, restore)


def _rms_norm_modules(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> dict[str, Side]:
    sides = {}
    if has_sglang():
        parts.publish()
        from sglang.srt.layers.layernorm import RMSNorm

        stock = RMSNorm(len(weight))
        stock.weight.data = weight
        sides[STOCK] = Side(partial(stock, x.clone(), residual.clone()))  # overwrites them on a GPU
    if has_transformers():
        from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm

        theirs = Qwen2RMSNorm(len(weight))
        theirs.weight.data = weight
        sides["transformers"] = Side(lambda: (theirs(total := x + residual), total))
    return sides


def add_rms_norm(device: torch.device) -> Iterator[Case]:
    return (_add_norm("add_rms_norm", rows, 1280, device) for rows in (1024, 8192, 81920))


def add_layer_norm(device: torch.device) -> Iterator[Case]:
    return (_add_norm("add_layer_norm", rows, 1152, device) for rows in (1024, 8192, 81920))


def _pos_embed(family: str, size: str, grid: list[tuple[int, int, int]], device: torch.device) -> Case:
    side, width, mode = {"qwen3_vl": (48, 1152, "bilinear"), "glm4v": (24, 1536, "bicubic")}[family]
    table, x = _random(device, side * side, width), _random(device, sum(t * h * w for t, h, w in grid), width)
    target = x.clone()
    plain = Side(partial(reference.add_pos_embed, x, table, grid, 2, mode))
    sides = {STOCK: _stock_pos_embed(family, x, table, grid)} if has_sglang() else {PLAIN: plain}
    options: dict[str, Any] = {"table": (side, mode)}
    sides[OURS] = Side(
        lambda: ops.add_pos_embed(target, table, ops.vision_layout(grid, 2, device, **options))
    )
    sides |= {PLAIN: plain, FLOOR: Side(partial(target.copy_, x))}
    return Case("add_pos_embed", f"{family}, {size}", sides, close, partial(target.copy_, x))


def _stock_pos_embed(
    family: str, x: torch.Tensor, table: torch.Tensor, grid: list[tuple[int, int, int]]
) -> Side:
    tower = parts.build_tower(family, DTYPE, depth=1, hidden_size=x.shape[1]).to(x.device)
    if family == "qwen3_vl":
        tower.pos_embed.weight.data = table
        target = x.clone()
        name = "vectorized" if tower._use_vectorized_pos_embed(len(grid)) else "from_list"
        return Side(lambda: target.add_(getattr(tower, f"fast_pos_embed_interpolate_{name}")(grid)))
    tower.embeddings.position_embedding.weight.data = table
    frames = [(1, h, w) for t, h, w in grid for _ in range(t)]
    coordinates = reference.coordinates(grid, 2).to(x.device).T
    return Side(
        partial(tower.embeddings, x, [h * w for _, h, w in frames], torch.tensor(frames), *coordinates)
    )


def add_pos_embed(device: torch.device) -> Iterator[Case]:
    for family, (h, w) in (("qwen3_vl", (68, 120)), ("glm4v", (78, 138))):
        yield _pos_embed(family, "1080p", [(1, h, w)], device)
        yield _pos_embed(family, "16 images of 2 shapes", [(1, 28, 28), (1, 24, 36)] * 8, device)
        yield _pos_embed(family, "video 80x26x46", [(80, 26, 46)], device)


def _patchify(count: int, height: int, width: int) -> Case:
    frames = torch.randint(0, 256, (count, height, width, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    ours = partial(ops.patchify, frames, reference.normalization_table(DTYPE), 14, 2, 2)
    result = ours()
    sides = {PLAIN: Side(partial(reference.patchify, frames, 14, 2, 2, DTYPE)), OURS: Side(ours)}
    sides[FLOOR] = Side(lambda: allocate(result.shape, DTYPE).copy_(result))
    return Case("patchify", f"{count}x{height}x{width} to bf16", sides)


def patchify(device: torch.device) -> Iterator[Case]:
    return (_patchify(*shape) for shape in ((1, 476, 644), (1, 1092, 1932), (60, 448, 812)))
