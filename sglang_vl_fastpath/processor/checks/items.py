"""Checks a processor's items for what would raise in the scheduler, and so stop the server."""

from typing import Any

import torch

from sglang_vl_fastpath.common.item_marks import table_of
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.qwen import Qwen25


def check(call: Call, output: upstream.Output) -> None:
    for item in output.mm_items:
        if fault := _item_fault(call, item):
            raise ValueError(fault)
    forms = {(item.modality, item.precomputed_embeddings is None) for item in output.mm_items}
    if len(forms) > len(dict(forms)):
        raise ValueError(
            "A request's images, or its videos, must be all pixels or all precomputed embeddings."
        )


def grid_fault(grid: object, merge: int) -> str | None:
    if not isinstance(grid, torch.Tensor):
        return f"A grid must be a tensor of whole numbers, and this one is a {type(grid).__name__}."
    if grid.dtype not in (torch.int32, torch.int64) or grid.dim() != 2 or grid.shape[1] != 3 or not len(grid):
        return f"A grid must have rows of three whole numbers, and not {list(grid.shape)} of {grid.dtype}."
    for t, h, w in grid.tolist():
        if min(t, h, w) < 1 or h % merge or w % merge:
            return f"The grid {[t, h, w]} must be positive, with a height and a width that {merge} divides."
    return None


def _item_fault(call: Call, item: upstream.Item) -> str | None:
    kind, pixels = item.modality.name.lower(), call.family.whole.image_processor
    if kind not in call.media:
        return f"This model takes no {kind}."
    tokens = sum(last + 1 - first for first, last in item.offsets or ())
    if item.precomputed_embeddings is not None:
        return _embedding_fault(call, item.precomputed_embeddings, tokens)
    if item.format.name == "PRECOMPUTED_EMBEDDING" and (fault := _given_embedding_fault(call, item, tokens)):
        return fault
    shape = _shape(item.feature)
    if shape is None or len(shape) != 2:
        return (
            f"Preprocessed {kind} data must be a tensor with two dimensions, and not {_name(item.feature)}."
        )
    grid: Any = item.model_specific_data.get(f"{kind}_grid_thw")
    if fault := grid_fault(grid, pixels.merge_size):
        return fault
    frames = 1 if kind == "image" and table_of(item) else pixels.temporal_patch_size
    width = 3 * frames * pixels.patch_size**2
    if shape[1] != width and kind == "image" and isinstance(call.family, Qwen25):
        return _embedding_fault(call, item.feature, tokens)  # this model takes any other width for embeddings
    patches = sum(t * h * w for t, h, w in grid.tolist())
    if shape != (patches, width):
        return f"The {kind}'s grid needs {patches} rows of {width} pixels, and not {shape[0]} of {shape[1]}."
    if tokens and tokens != patches // pixels.merge_size**2:
        return (
            f"The prompt has {tokens} {kind} tokens where the {kind} makes {patches // pixels.merge_size**2}."
        )
    return None


def _given_embedding_fault(call: Call, item: upstream.Item, tokens: int) -> str | None:
    """SGLang hands this format to the model as if it were pixels, and only one model can tell."""
    pixels = call.family.whole.image_processor
    if (_shape(item.feature) or ())[1:] == (3 * pixels.temporal_patch_size * pixels.patch_size**2,):
        return None  # which stock serves
    fault = _embedding_fault(call, item.feature, tokens)
    if fault or (item.is_image() and isinstance(call.family, Qwen25)):
        return fault
    return (
        "This model cannot take an embedding in the format precomputed_embedding. "
        "Send it as precomputed_embeddings, in the format processor_output."
    )


def _embedding_fault(call: Call, embedding: object, tokens: int) -> str | None:
    config = call.owner.hf_config
    levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    width = config.get_text_config().hidden_size * levels
    shape = _shape(embedding)
    if shape is None or len(shape) < 2 or shape[-1] != width:
        return f"A precomputed embedding must be a tensor with rows of {width}, and not {_name(embedding)}."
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


def _name(value: object) -> str:
    return f"a {type(value).__name__}" if (shape := _shape(value)) is None else f"one of {list(shape)}"
