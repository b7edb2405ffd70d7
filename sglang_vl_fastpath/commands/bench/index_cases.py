"""Cases of the index ops, which run on the host whatever the device."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.commands.bench.peers import PLAIN, STOCK, has_sglang, has_transformers
from sglang_vl_fastpath.commands.bench.timing import OURS, Case, Side
from sglang_vl_fastpath.testing import reference
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.prompts import IMAGE, VIDEO, Prompt, sglang_function


def _images(model_type: str, count: int, h: int, w: int) -> tuple[str, Prompt]:
    prompt = Prompt(model_type).text(15)
    for _ in range(count):
        prompt.image(h, w)
    return f"{count} image{'s' * (count > 1)} 1x{h}x{w}", prompt.text(30)


def _video(model_type: str, t: int, h: int, w: int) -> tuple[str, Prompt]:
    return f"video {t}x{h}x{w}", Prompt(model_type).text(15).video(t, h, w).text(30)


def _mrope(size: str, prompt: Prompt) -> Case:
    arguments = prompt.arguments()
    if has_sglang():
        call = partial(sglang_function(prompt.function), **arguments)
        sides = {
            STOCK: Side(call),
            OURS: Side(call, f"{FAMILIES[prompt.model_type].processor.prefix}_mrope"),
        }
    else:
        ours = partial(getattr(ops, prompt.function), **arguments)
        sides = {PLAIN: Side(partial(reference.positions, prompt)), OURS: Side(ours)}
    if prompt.model_type == "qwen3_vl" and has_transformers("vision_utils"):
        sides["transformers"] = Side(_transformers_mrope(arguments))
    return Case(prompt.function, f"{prompt.model_type}, {size}", sides)


def _transformers_mrope(arguments: dict[str, Any]) -> Any:
    from transformers import Qwen3VLConfig, Qwen3VLModel

    with torch.device("meta"):
        model = Qwen3VLModel(Qwen3VLConfig(text_config={"num_hidden_layers": 1}, vision_config={"depth": 1}))
    ids = arguments["input_ids"]
    kinds = (ids == IMAGE) + 2 * (ids == VIDEO)
    return partial(model.get_rope_index, ids, kinds, arguments["image_grid_thw"], arguments["video_grid_thw"])


def get_rope_index(device: torch.device) -> Iterator[Case]:
    yield _mrope(*_images("qwen2_5_vl", 1, 68, 120))
    yield _mrope(*_images("qwen2_5_vl", 16, 28, 28))
    yield _mrope(*_images("qwen2_5_vl", 160, 28, 28))
    yield _mrope(*_video("qwen2_5_vl", 64, 22, 40))
    for shape in ((64, 22, 40), (384, 20, 32), (640, 22, 40)):
        yield _mrope(*_video("qwen3_vl", *shape))


def get_rope_index_glm4v(device: torch.device) -> Iterator[Case]:
    yield _mrope(*_images("glm4v", 1, 68, 120))
    yield _mrope(*_video("glm4v", 64, 22, 40))
    yield _mrope(*_video("glm4v", 640, 22, 40))


def compute_cu_seqlens_from_grid_numpy(device: torch.device) -> Iterator[Case]:
    for rows in (128, 512, 2048, 8192, 81920):
        generator = torch.Generator().manual_seed(rows)
        grid = torch.randint(2, 60, (rows, 3), generator=generator)
        grid[:, 0] = torch.randint(1, 4, (rows,), generator=generator)
        sides = {}
        if has_sglang():
            from sglang.srt.models import utils

            sides[STOCK] = Side(partial(utils.compute_cu_seqlens_from_grid_numpy, grid))
        plain = Side(partial(reference.cu_seqlens, grid))
        sides = (sides or {PLAIN: plain}) | {
            OURS: Side(partial(ops.compute_cu_seqlens_from_grid_numpy, grid))
        }
        sides[PLAIN] = plain
        if has_transformers("vision_utils"):
            from transformers.vision_utils import get_vision_cu_seqlens

            sides["transformers"] = Side(partial(get_vision_cu_seqlens, grid))
        yield Case("compute_cu_seqlens_from_grid_numpy", f"{rows} rows", sides)


def _layout(size: str, grid: list[tuple[int, int, int]], device: torch.device) -> Case:
    """Qwen2.5-VL's layout. Stock has no one function for it; the `tower` cases compare with stock."""

    def ours() -> list[Any]:
        layout = ops.vision_layout(grid, 2, device, window=4)
        assert layout.windowed is not None
        return [
            layout.window_order,
            layout.windowed.cu_seqlens,
            layout.full.cu_seqlens,
            layout.coordinates[:, :2],
        ]

    def finish(order: torch.Tensor, boundaries: Any, coordinates: torch.Tensor) -> list[Any]:
        parts = [order, torch.as_tensor(boundaries), reference.cu_seqlens(torch.tensor(grid))]
        return [
            part.to(device, torch.int32) for part in (*parts, coordinates.view(-1, 4, 2)[order].view(-1, 2))
        ]

    sides = {PLAIN: Side(lambda: finish(*reference.windows(grid, 2, 4), reference.coordinates(grid, 2)))}
    sides[OURS] = Side(ours)
    if has_transformers("vision_utils"):
        from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

        def theirs(rows: torch.Tensor = torch.tensor(grid)) -> list[Any]:  # noqa: B008
            order, boundaries = get_vision_window_index(rows, 2, 112, 14)
            return finish(order, boundaries, get_vision_position_ids(rows, 2))

        sides["transformers"] = Side(theirs)
    return Case("vision_layout", size, sides)


def vision_layout(device: torch.device) -> Iterator[Case]:
    yield _layout("1 image 1x78x138", [(1, 78, 138)], device)
    yield _layout("16 images of 2 shapes", [(1, 28, 28), (1, 24, 36)] * 8, device)
    yield _layout("160 images of 2 shapes", [(1, 28, 28), (1, 24, 36)] * 80, device)
