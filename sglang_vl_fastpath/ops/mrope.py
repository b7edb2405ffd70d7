"""M-RoPE positions of a prompt. The families differ only in how their spans are found."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from numbers import Real
from typing import Any

import numpy as np
import torch

from sglang_vl_fastpath.ops.spans import (
    Block,
    IrregularPrompt,
    Span,
    block,
    positions_from_spans,
    timed_block,
)

# These put a timestamp before each frame, so every frame of a video is a span of its own.
_SPAN_PER_FRAME = frozenset({"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"})
QWEN_MODEL_TYPES = _SPAN_PER_FRAME | {"qwen2_vl", "qwen2_5_vl"}

Spans = Iterable[Span]


def get_rope_index(
    spatial_merge_size: int,
    image_token_id: int,
    video_token_id: int,
    vision_start_token_id: int,
    model_type: str,
    tokens_per_second: float | None = None,
    input_ids: torch.Tensor | None = None,
    image_grid_thw: torch.Tensor | None = None,
    video_grid_thw: torch.Tensor | None = None,
    second_per_grid_ts: Any = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions (3, batch, length) and deltas (batch, 1) for Qwen-VL, as SGLang's function of this name."""
    if model_type not in QWEN_MODEL_TYPES:
        raise IrregularPrompt(f"model type {model_type} is not covered")
    if len({image_token_id, video_token_id, vision_start_token_id}) < 3:
        raise IrregularPrompt("special tokens share an id")
    ids = _prompts(input_ids, image_grid_thw, video_grid_thw)
    images = _merged(image_grid_thw, spatial_merge_size, ids.size)
    videos = _merged(video_grid_thw, spatial_merge_size, ids.size)
    if second_per_grid_ts is not None and videos:
        # Stock looks up an entry for every video span, even where it then ignores it.
        spans = sum(t for t, _, _ in videos) if model_type in _SPAN_PER_FRAME else len(videos)
        is_sequence = (
            isinstance(second_per_grid_ts, list | tuple) or getattr(second_per_grid_ts, "ndim", 0) > 0
        )
        if not is_sequence or len(second_per_grid_ts) < spans:
            raise IrregularPrompt("second_per_grid_ts is too short")
    if model_type == "qwen2_5_vl":
        if not isinstance(tokens_per_second, int | float) or any(t > 1 for t, _, _ in images):
            raise IrregularPrompt("time cannot be scaled")
        video_blocks = _timed_blocks(videos, second_per_grid_ts, tokens_per_second)
    else:
        video_blocks = _frame_blocks(videos) if model_type in _SPAN_PER_FRAME else _blocks(videos)
    image_blocks = _blocks(images)

    def find_spans(row: np.ndarray) -> Spans:
        starts, ends = _runs((row == image_token_id) | (row == video_token_id))
        tokens = row.data
        # Stock reads the token after every vision start, and counts only the runs that follow one.
        if tokens[-1] == vision_start_token_id or any(
            not start or tokens[start - 1] != vision_start_token_id for start in starts
        ):
            raise IrregularPrompt("vision starts and media tokens do not pair up")
        sources = [image_blocks if tokens[start] == image_token_id else video_blocks for start in starts]
        return zip(starts, ends, sources)

    return _index(ids, None, find_spans)


def get_rope_index_glm4v(
    input_ids: torch.Tensor,
    hf_config: Any,
    image_grid_thw: torch.Tensor | None,
    video_grid_thw: torch.Tensor | None,
    attention_mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions (3, batch, length) and deltas (batch, 1) for GLM-V, as SGLang's function of this name."""
    media, opens, closes = (
        hf_config.image_token_id,
        hf_config.video_start_token_id,
        hf_config.video_end_token_id,
    )
    if len({media, opens, closes}) < 3:
        raise IrregularPrompt("special tokens share an id")
    ids = _prompts(input_ids, image_grid_thw, video_grid_thw)
    if ids.dtype != np.int64:
        raise IrregularPrompt("GLM's input_ids must be int64")
    merge = hf_config.vision_config.spatial_merge_size
    image_blocks = _blocks(_merged(image_grid_thw, merge, ids.size))
    frame_blocks = _frame_blocks(_merged(video_grid_thw, merge, ids.size))

    def find_spans(row: np.ndarray) -> Spans:
        starts, ends = _runs(row == media)
        # Frames and images share a token; the last video marker before a run says which it is.
        sources = [image_blocks] * len(starts)
        markers = ((row == opens) | (row == closes)).nonzero()[0].tolist()
        firsts = [bisect(starts, marker) for marker in markers]
        for marker, first, stop in zip(markers, firsts, [*firsts[1:], len(starts)]):
            if row[marker] == opens:
                sources[first:stop] = [frame_blocks] * (stop - first)
        return zip(starts, ends, sources)

    return _index(ids, _kept(attention_mask, ids), find_spans)


def _index(
    ids: np.ndarray, kept: np.ndarray | None, find_spans: Callable[[np.ndarray], Spans]
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, length = ids.shape
    rows, deltas = [], np.empty((batch, 1), np.int64)
    for i in range(batch):
        row = ids[i] if kept is None else ids[i, kept[i]]
        positions, end = positions_from_spans(len(row), find_spans(row))
        if kept is not None:
            padded = np.ones((3, length), np.int64)
            padded[:, kept[i]] = positions
            positions = padded
        rows.append(positions)
        deltas[i, 0] = end - length
    stacked = rows[0].reshape(3, 1, length) if batch == 1 else np.stack(rows, axis=1)
    return torch.from_numpy(stacked.astype(ids.dtype, copy=False)), torch.from_numpy(deltas)


def _is_index_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in (torch.int64, torch.int32)


def _prompts(input_ids: Any, image_grid_thw: Any, video_grid_thw: Any) -> np.ndarray:
    if image_grid_thw is None and video_grid_thw is None:
        raise IrregularPrompt("the prompt has no media")
    if not _is_index_tensor(input_ids) or (ids := input_ids.numpy()).ndim != 2 or not ids.size:
        raise IrregularPrompt("input_ids is not a batch of integer prompts on the CPU")
    return ids


def _kept(attention_mask: Any, ids: np.ndarray) -> np.ndarray | None:
    """Which tokens the mask keeps, or None for all."""
    if attention_mask is None:
        return None
    usable = _is_index_tensor(attention_mask) or getattr(attention_mask, "dtype", None) is torch.bool
    if not usable or attention_mask.shape != ids.shape:
        raise IrregularPrompt("the attention mask does not match the prompt")
    kept = attention_mask.cpu().numpy() == 1
    if np.count_nonzero(kept) == kept.size:
        return None
    if not kept.any(axis=1).all():
        raise IrregularPrompt("the attention mask hides a whole prompt")
    return kept


def _merged(grid_thw: Any, merge: int, most_tokens: int) -> list[tuple[int, int, int]]:
    """The grid's rows in tokens. Each must fit in the prompts, which bounds what a block allocates."""
    if grid_thw is None:
        return []
    if not _is_index_tensor(grid_thw) or grid_thw.ndim != 2 or grid_thw.shape[1] != 3:
        raise IrregularPrompt("a grid is not an (n, 3) integer tensor on the CPU")
    shapes = [(t, h // merge, w // merge) for t, h, w in grid_thw.tolist()]
    for t, h, w in set(shapes):
        if t < 1 or h < 1 or w < 1 or t * h * w > most_tokens:
            raise IrregularPrompt("a grid is empty or larger than the prompt")
    return shapes


def _blocks(shapes: list[tuple[int, int, int]]) -> Iterator[Block]:
    last = None
    for shape in shapes:
        if shape != last:
            last, current = shape, block(*shape)
        yield current


def _frame_blocks(shapes: list[tuple[int, int, int]]) -> Iterator[Block]:
    return chain.from_iterable(repeat(block(1, h, w), t) for t, h, w in shapes)


def _timed_blocks(
    shapes: list[tuple[int, int, int]], seconds: Any, tokens_per_second: float
) -> Iterator[Block]:
    for index, (t, h, w) in enumerate(shapes):
        step: Any = 1.0 if seconds is None else seconds[index]
        if not _is_number(step):
            raise IrregularPrompt("second_per_grid_ts does not hold numbers")
        # In torch and in this order, because ids depend on how each product is rounded.
        times = (torch.arange(t) * step * tokens_per_second).long().numpy()
        if times.min() < 0 or times.max() >= 2**30:
            raise IrregularPrompt("a video's time is out of range")
        yield timed_block(times, h, w)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.is_cpu and not value.dim())


def _runs(mask: np.ndarray) -> tuple[list[int], list[int]]:
    """Where each run of True starts and ends."""
    padded = np.frombuffer(b"\0%b\0" % mask.tobytes(), np.bool_)
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return edges[::2], edges[1::2]
