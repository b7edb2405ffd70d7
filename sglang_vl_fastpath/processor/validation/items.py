"""Checks a processor's items for what would raise in the scheduler, and so stop the server.

Each function that looks for a fault returns a message for the client, or None.
"""

from typing import Any

import torch

from sglang_vl_fastpath.common.item_marks import table_of
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.models.qwen import Qwen25


def check_items(ctx: RequestContext, output: upstream.Output) -> None:
    for item in output.mm_items:
        if fault := _item_fault(ctx, item):
            raise ValueError(fault)
    formats = {(item.modality, item.precomputed_embeddings is None) for item in output.mm_items}
    if len(formats) > len(dict(formats)):
        raise ValueError(
            "A request's images, or its videos, must be all pixels or all precomputed embeddings."
        )


def grid_fault(grid: object, merge_size: int) -> str | None:
    if not isinstance(grid, torch.Tensor):
        return f"A grid must be a tensor of whole numbers, and this one is a {type(grid).__name__}."
    if grid.dtype not in (torch.int32, torch.int64) or grid.dim() != 2 or grid.shape[1] != 3 or not len(grid):
        return f"A grid must have rows of three whole numbers, and not {list(grid.shape)} of {grid.dtype}."
    for t, h, w in grid.tolist():
        if min(t, h, w) < 1 or h % merge_size or w % merge_size:
            return (
                f"The grid {[t, h, w]} must be positive, with a height and a width that {merge_size} divides."
            )
    return None


def _item_fault(ctx: RequestContext, item: upstream.Item) -> str | None:
    kind = item.modality.name.lower()
    image_processor = ctx.family.hf_processor.image_processor
    if kind not in ctx.media:
        return f"This model takes no {kind}."
    tokens = sum(last + 1 - first for first, last in item.offsets or ())
    if item.precomputed_embeddings is not None:
        return _embedding_fault(ctx, item.precomputed_embeddings, tokens)
    if item.format.name == "PRECOMPUTED_EMBEDDING" and (fault := _given_embedding_fault(ctx, item, tokens)):
        return fault
    shape = _shape(item.feature)
    if shape is None or len(shape) != 2:
        found = _describe(item.feature)
        return f"Preprocessed {kind} data must be a tensor with two dimensions, and not {found}."
    grid: Any = item.model_specific_data.get(f"{kind}_grid_thw")
    if fault := grid_fault(grid, image_processor.merge_size):
        return fault
    frames = 1 if kind == "image" and table_of(item) else image_processor.temporal_patch_size
    width = 3 * frames * image_processor.patch_size**2
    if shape[1] != width and kind == "image" and isinstance(ctx.family, Qwen25):
        return _embedding_fault(ctx, item.feature, tokens)  # this model takes any other width for embeddings
    patches = sum(t * h * w for t, h, w in grid.tolist())
    if shape != (patches, width):
        return f"The {kind}'s grid needs {patches} rows of {width} pixels, and not {shape[0]} of {shape[1]}."
    needed = patches // image_processor.merge_size**2
    if tokens and tokens != needed:
        return f"The prompt has {tokens} {kind} tokens where the {kind} makes {needed}."
    return None


def _given_embedding_fault(ctx: RequestContext, item: upstream.Item, tokens: int) -> str | None:
    """Checks the format `precomputed_embedding`.

    SGLang passes it on as pixels, and only Qwen2.5-VL can tell.
    """
    image_processor = ctx.family.hf_processor.image_processor
    if (_shape(item.feature) or ())[1:] == (
        3 * image_processor.temporal_patch_size * image_processor.patch_size**2,
    ):
        return None  # it is pixels after all, which stock serves
    fault = _embedding_fault(ctx, item.feature, tokens)
    if fault or (item.is_image() and isinstance(ctx.family, Qwen25)):
        return fault
    return (
        "This model cannot take an embedding in the format precomputed_embedding. "
        "Send it as precomputed_embeddings, in the format processor_output."
    )


def _embedding_fault(ctx: RequestContext, embedding: object, tokens: int) -> str | None:
    config = ctx.sglang_processor.hf_config
    levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    width = config.get_text_config().hidden_size * levels
    shape = _shape(embedding)
    if shape is None or len(shape) < 2 or shape[-1] != width:
        return (
            f"A precomputed embedding must be a tensor with rows of {width}, and not {_describe(embedding)}."
        )
    rows = torch.Size(shape[:-1]).numel()
    if rows < tokens:
        return f"The precomputed embedding has {rows} rows for the prompt's {tokens} media tokens."
    return None


def _shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    if hasattr(value, "proxy_state"):  # it is in the CUDA IPC pool already
        return tuple(value.proxy_state["ipc_extra"]["recons_shape"])
    return None


def _describe(value: object) -> str:
    shape = _shape(value)
    return f"a {type(value).__name__}" if shape is None else f"one of {list(shape)}"
