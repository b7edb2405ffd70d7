"""Makes SGLang's items and its result from prepared parts, and hands the features to its transport."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sglang_vl_fastpath.common.item_marks import KEEP
from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.cache.entries import Entry, Part
from sglang_vl_fastpath.processor.cache.sources import key_of
from sglang_vl_fastpath.processor.family import Family
from sglang_vl_fastpath.processor.job import Job
from sglang_vl_fastpath.processor.prompt import Spans

TIMING = "second_per_grid_ts"
_FOR_POSITIONS = ("image_grid_thw", "video_grid_thw", TIMING)


def as_stock_groups(family: Family, parts: Sequence[Part]) -> list[tuple[int, ...]]:
    """The images come first, each by itself."""
    videos = tuple(place for place, part in enumerate(parts) if part.kind == "video")
    apart: list[tuple[int, ...]] = [(place,) for place in range(len(parts))]
    is_one_item = family.joins_videos([parts[place].grid[0] for place in videos])
    return [*apart[: -len(videos)], videos] if is_one_item else apart


def data_of(parts: Sequence[Part]) -> dict[str, Any]:
    """All that an item has beside its features."""
    first = parts[0]
    data: dict[str, Any] = {f"{first.kind}_grid_thw": torch.from_numpy(np.array([one.grid for one in parts]))}
    if first.step_seconds is not None:
        data[TIMING] = torch.from_numpy(np.array([one.step_seconds for one in parts], np.float32))
    return data | ({byte_tables.KEY: first.table} if first.table else {})


def item_of(owner: upstream.Processor, entry: Entry) -> upstream.Item:
    modality = load(upstream.Kinds).Modality[entry.parts[0].kind.upper()]
    item = load(upstream.Items).MultimodalDataItem(
        modality=modality, feature=entry.feature, model_specific_data=data_of(entry.parts)
    )
    [item] = owner._postprocess_mm_items_before_transport([item], images=None)
    for name, value in (entry.identity or {}).items():
        setattr(item, name, value)
    return item


def position_data(items: Sequence[upstream.Item]) -> Mapping[str, torch.Tensor]:
    """The grids and the timing of all items."""
    found = {name: [item.model_specific_data.get(name) for item in items] for name in _FOR_POSITIONS}
    given = {name: [torch.as_tensor(one) for one in some if one is not None] for name, some in found.items()}
    return {name: torch.cat(some) for name, some in given.items() if some}


def assemble(
    owner: upstream.Processor, job: Job, ids: np.ndarray, placed: Sequence[tuple[Entry, Spans]]
) -> upstream.Output:
    family, fields = job.family, job.family.output_fields(owner)
    if "chat_prefix" in job.switches:  # under this flag, SGLang ties all that follows a video to every item
        fields.pop("causal_media_prefix", None)
    items = [item_of(owner, entry) for entry, _ in placed]
    for item, (_, spans) in zip(items, placed):
        item.offsets = spans
    positions, delta = family.positions(owner, torch.from_numpy(ids), items, position_data(items))
    return load(upstream.Outputs).MultimodalProcessorOutput(
        input_ids=ids.tolist(),
        mm_items=items,
        mrope_positions=positions,
        mrope_position_delta=delta,
        **fields,
    )


def mark_for_keeping(output: upstream.Output, entries: Sequence[Entry], tenant: object) -> None:
    """Only items that have their identity, since SGLang would hash the mark with them."""
    for item, entry in zip(output.mm_items, entries):
        if entry.identity and len(entry.parts) == 1:
            item.model_specific_data[KEEP] = key_of("tenant", tenant)


def send(owner: upstream.Processor, output: upstream.Output, is_short_way: bool) -> upstream.Output:
    """Nothing may be awaited after this, or a cancelled request would keep its room in the CUDA IPC pool."""
    if is_short_way or owner.keep_mm_features_on_device:  # where stock, too, spares the scheduler this
        output.padded_input_ids = output.build_padded_input_ids(output.input_ids, output.mm_items)
    output.mm_items = owner._prepare_mm_items_for_transport(output.mm_items)
    mark_for_deferral(owner, output.mm_items)
    return output


def mark_for_deferral(owner: object, items: list[upstream.Item]) -> None:
    if mark := getattr(owner, "_mark_cuda_ipc_features_for_deferred_reconstruction", None):  # Qwen's
        mark(items)


def discard(owner: upstream.Processor, output: upstream.Output) -> None:
    """Give back the room in the CUDA IPC pool that a result holds, since it will never be sent."""
    for value in (one for item in output.mm_items for one in (item.feature, item.precomputed_embeddings)):
        if isinstance(value, load(upstream.CudaIpc).CudaIpcTensorTransportProxy):
            owner.cudaipc_mmfeature_pool.cancel_proxy(value)
