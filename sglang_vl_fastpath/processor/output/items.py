"""Builds SGLang's items and its result, and hands the features to its transport."""

from collections.abc import Sequence

import numpy as np
import torch

from sglang_vl_fastpath.common.item_marks import KEEP, SALT, STEP
from sglang_vl_fastpath.common.media import KINDS
from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs.digests import key_of
from sglang_vl_fastpath.processor.layout import Layout
from sglang_vl_fastpath.processor.prompt import Spans
from sglang_vl_fastpath.processor.types import ItemMetadata, PreparedItem
from sglang_vl_fastpath.processor.video import steps

TIMING = "second_per_grid_ts"
_POSITION_INPUTS = ("image_grid_thw", "video_grid_thw", TIMING)


def model_specific_data(item: PreparedItem) -> dict[str, object]:
    """Returns all that SGLang's item has beside its feature."""
    data: dict[str, object] = {**_grids_and_timing(item.contents)}
    if byte_table := item.contents[0].byte_table:
        data[byte_tables.KEY] = byte_table
    return data


def _grids_and_timing(contents: Sequence[ItemMetadata]) -> dict[str, torch.Tensor]:
    """Returns them for some images and videos, by the names under which M-RoPE takes them."""
    data = {}
    for kind in KINDS:
        if grids := [metadata.grid for metadata in contents if metadata.kind == kind]:
            data[f"{kind}_grid_thw"] = torch.from_numpy(np.array(grids))
    if timing := [
        metadata.seconds_per_grid for metadata in contents if metadata.seconds_per_grid is not None
    ]:
        data[TIMING] = torch.from_numpy(np.array(timing, np.float32))
    return data


def build_item(ctx: RequestContext, item: PreparedItem) -> upstream.Item:
    modality = upstream.load(upstream.Kinds).Modality[item.contents[0].kind.upper()]
    sglang_item = upstream.load(upstream.Items).MultimodalDataItem(
        modality=modality, feature=item.feature, model_specific_data=model_specific_data(item)
    )
    [sglang_item] = ctx.sglang_processor._postprocess_mm_items_before_transport([sglang_item], images=None)
    for name, value in (item.identity or {}).items():
        setattr(sglang_item, name, value)
    return sglang_item


def position_data(sglang_items: Sequence[upstream.Item]) -> dict[str, torch.Tensor]:
    """Returns the grids and the timing of all items, by the names under which M-RoPE takes them."""
    data = {}
    for name in _POSITION_INPUTS:
        values = [item.model_specific_data.get(name) for item in sglang_items]
        tensors = [torch.as_tensor(value) for value in values if value is not None]
        if tensors:
            data[name] = torch.cat(tensors)
    return data


def place_items(ctx: RequestContext, placed: Sequence[tuple[PreparedItem, Spans]]) -> list[upstream.Item]:
    """Returns SGLang's items, each at its spans of the prompt."""
    keeps_embeddings = "embedding_cache" in ctx.switches and ctx.cache is not None and ctx.cache.media_returns
    tenant = key_of("tenant", ctx.tenant)
    sglang_items = []
    for item, spans in placed:
        sglang_item = build_item(ctx, item)
        sglang_item.offsets = spans
        if keeps_embeddings and item.identity and len(item.contents) == 1:  # SGLang must not hash the mark
            sglang_item.model_specific_data[KEEP] = tenant
        if ctx.hashes_tenant:
            sglang_item.model_specific_data[SALT] = tenant
        sglang_items.append(sglang_item)
    return sglang_items


def place_parts(ctx: RequestContext, parts: Sequence[PreparedItem], spans: Spans) -> list[upstream.Item]:
    """Returns SGLang's item for an image or a video, or one for each time step of a list of frames."""
    sglang_items = place_items(ctx, list(zip(parts, steps.spans_by_step(spans, len(parts)))))
    if len(parts) > 1:
        for number, sglang_item in enumerate(sglang_items):
            sglang_item.model_specific_data[STEP] = [number, len(parts)]
    return sglang_items


def positions_of(
    ctx: RequestContext, layout: Layout, sglang_items: list[upstream.Item]
) -> upstream.MropePositions:
    """Returns M-RoPE's positions. The items only open a shortcut for a prompt without videos."""
    data = _grids_and_timing(layout.metadata)
    return ctx.family.positions(ctx.sglang_processor, torch.from_numpy(layout.ids), sglang_items, data)


def build_output(
    ctx: RequestContext, ids: np.ndarray, sglang_items: list[upstream.Item], mrope: upstream.MropePositions
) -> upstream.Output:
    """Returns SGLang's result for a prompt's final ids."""
    fields = ctx.family.output_fields(ctx.sglang_processor)
    if "chat_prefix" in ctx.switches:  # or SGLang would tie all that follows a video to every item
        fields.pop("causal_media_prefix", None)
    positions, delta = mrope
    return upstream.load(upstream.Outputs).MultimodalProcessorOutput(
        input_ids=ids.tolist(),
        mm_items=sglang_items,
        mrope_positions=positions,
        mrope_position_delta=delta,
        **fields,
    )


def send(ctx: RequestContext, output: upstream.Output) -> upstream.Output:
    """Returns the result with its features in SGLang's transport.

    Nothing may be awaited after this, or a cancelled request would keep its room in the CUDA IPC pool.
    """
    sglang_processor = ctx.sglang_processor
    if ctx.is_artifact_path or sglang_processor.keep_mm_features_on_device:  # there stock, too, pads the ids
        output.padded_input_ids = output.build_padded_input_ids(output.input_ids, output.mm_items)
    output.mm_items = sglang_processor._prepare_mm_items_for_transport(output.mm_items)
    mark_for_deferral(ctx, output.mm_items)
    return output


def mark_for_deferral(ctx: RequestContext, sglang_items: list[upstream.Item]) -> None:
    """Lets the scheduler read the features from the CUDA IPC pool only when it needs them. Only Qwen can."""
    mark = getattr(ctx.sglang_processor, "_mark_cuda_ipc_features_for_deferred_reconstruction", None)
    if mark:
        mark(sglang_items)
