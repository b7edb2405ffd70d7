"""Cases of SGLang's towers at the real models' width and depth."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from sglang_vl_fastpath.commands.bench.peers import STOCK, has_sglang
from sglang_vl_fastpath.commands.bench.timing import OURS, Case, Side, now
from sglang_vl_fastpath.commands.bench.workloads import MIXED_SIZES
from sglang_vl_fastpath.layers.graphs import SIZES
from sglang_vl_fastpath.ops.cache import geometry_cache
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import distance
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS


def _grid(family: str, sizes: list[tuple[int, int]], steps: int = 1) -> list[tuple[int, int, int]]:
    block = 2 * FAMILIES[family].patch_size
    return [(steps, 2 * round(height / block), 2 * round(width / block)) for width, height in sizes]


def _close(ours: torch.Tensor, stock: torch.Tensor) -> None:
    """Rounding to bfloat16 adds up over some thirty blocks. The tests hold the exact bound."""
    found = distance(ours, stock)
    if not found < 0.08:
        raise AssertionError(f"the relative distance is {found:.3g}")


class _Clock:
    """Adds up the time inside the modules that it wraps, on a CPU.

    On a GPU that would take a sync around each of them, which hides those that stock makes and we do not.
    """

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self.runs = device.type == "cpu"

    def wrap(self, module: Any, forward: Callable[..., Any]) -> None:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = forward(*args, **kwargs)
            self.seconds += now() - start
            return result

        module.forward = timed if self.runs else forward


def _hollow_tower(family: str, clock: _Clock) -> Any:
    """Attention, MLP and mergers give way to cheap stand-ins: their time is left out anyway."""
    sizes: dict[str, Any] = {"intermediate_size": 64, "out_hidden_size": 64}
    if family == "qwen2_vl":
        sizes = {"mlp_ratio": 1, "hidden_size": 64}
    with parts.setting("on,-fixes,+triton"):
        tower = parts.build_tower(family, **FAMILIES[family].real_vision | sizes)
    for block in tower.blocks:
        clock.wrap(block.attn, lambda x, **_: x * 0.25)
        clock.wrap(block.mlp, lambda x: x * 0.125)
    for merger in (tower.merger, *getattr(tower, "deepstack_merger_list", ())):
        clock.wrap(merger, lambda x: x.flatten(1)[:: 1 if family == "glm4v" else 4, :64].clone())
    for projection in (tower.patch_embed, *([tower.downsample] if family == "glm4v" else [])):
        clock.wrap(projection, projection.forward)
    return tower


def _cases(
    name: str, family: str, tower: Any, size: str, grid: Any, unseen: bool = False, **options: Any
) -> Iterator[Case]:
    call = partial(tower, *parts.tower_inputs(tower, grid))

    def ours() -> torch.Tensor:
        if unseen:
            geometry_cache.clear()
        return call()

    patches = {"": f"{family}_layout"} | ({", +triton": "triton"} if tower.device.type == "cuda" else {})
    for label, patch in patches.items():
        sides = {STOCK: Side(call), OURS: Side(ours, patch)}
        yield Case(name, f"{family}, {size}{label}", sides, _close, **options)


def _outside_attention(family: str, device: torch.device) -> Iterator[Case]:
    clock = _Clock(device)
    hollow = _hollow_tower(family, clock)
    metric = "time outside attention and MLP" if clock.runs else "time with stand-ins for attention and MLP"
    cases = partial(_cases, "tower", family, hollow, excluded=lambda: clock.seconds, metric=metric)
    yield from cases("1080p", grid=_grid(family, [(1920, 1080)]))
    yield from cases("16 mixed images", grid=_grid(family, MIXED_SIZES))
    yield from cases("8-step video", grid=_grid(family, [(640, 360)], steps=8))
    yield from cases("640x480, never seen", grid=_grid(family, [(640, 480)]), unseen=True)
    yield from cases("smallest image, never seen", grid=[(1, 2, 2)], unseen=True)


def tower(device: torch.device) -> Iterator[Case]:
    for family in TOWERS if has_sglang() else ():
        yield from _outside_attention(family, device)


def tower_whole(device: torch.device) -> Iterator[Case]:
    """A CPU gets a small image, and float32 unless it multiplies bfloat16: otherwise a call takes minutes."""
    on_gpu = device.type == "cuda"
    width, height = (1920, 1080) if on_gpu else (224, 224)
    dtype = torch.bfloat16 if on_gpu or torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    for family in TOWERS if has_sglang() else ():
        with parts.setting("on,-fixes,+triton"):
            whole = parts.build_tower(family, dtype, **FAMILIES[family].real_vision)
        size = f"{width}x{height} {str(dtype).removeprefix('torch.')}"
        yield from _cases("tower_whole", family, whole, size, _grid(family, [(width, height)]))
        if on_gpu:
            yield from _small_image(family, whole)


def _small_image(family: str, whole: Any) -> Iterator[Case]:
    grid = _grid(family, [(448, 448)])
    yield from _cases("tower_whole", family, whole, "448x448", grid)
    call = partial(whole, *parts.tower_inputs(whole, grid))
    replayed = Side(call, "tower_graph", beside=",+triton")
    with parts.setting(replayed.setting):
        parts.capture_graphs(whole, SIZES[:2])
    sides = {STOCK: Side(call), OURS: replayed}
    yield Case("tower_whole", f"{family}, 448x448, +triton,+tower_graph", sides, _close)
