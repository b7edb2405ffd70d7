"""Reads an item's feature wherever SGLang has it: in shared memory, in a CUDA IPC pool, or offloaded."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.upstream import Item


def materialize(item: Item, device: torch.device) -> torch.Tensor:
    """Returns the feature as a tensor that work on the current stream may read."""
    if device.type == "cuda":
        if copied := item.model_specific_data.pop(_copy_event_key(), None):
            torch.cuda.current_stream(device).wait_event(copied)
        if item.has_cuda_ipc_proxy():
            item.reconstruct(_index(device))
    return item.feature


@contextlib.contextmanager
def borrow(item: Item, device: torch.device) -> Iterator[torch.Tensor]:
    """Yields the feature, which a single rank reads in the pool. The item is left with a copy on the host."""
    proxy = item.feature
    is_lent = device.type == "cuda" and item.can_defer_cuda_ipc_feature_reconstruction()
    if not is_lent or (view := proxy.borrow_on_target_device(_index(device))) is None:
        yield materialize(item, device)
        return
    try:
        yield view
    finally:
        side = _side_stream(_index(device))  # on a side stream, the tower need not wait for this copy
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            item.feature = torch.empty(view.shape, dtype=view.dtype, device="cpu", pin_memory=True)
            item.feature.copy_(view, non_blocking=True)
            item.model_specific_data[_copy_event_key()] = side.record_event()
            proxy.release_borrowed_on_current_stream()


def upload(features: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Returns the tensors on the device. They are pinned first, since a pageable copy would block."""
    if device.type != "cuda":
        return [feature.to(device) for feature in features]
    offloading = load(upstream.Schedule).host_offload_event
    if offloading is not None and any(feature.is_cpu for feature in features):
        torch.cuda.current_stream(device).wait_event(offloading)  # SGLang may still be offloading it
    # torch keeps a pinned block until the copy from it is done, and then uses it again.
    pinned = (
        feature.pin_memory() if feature.is_cpu and not feature.is_pinned() else feature
        for feature in features
    )
    return [feature.to(device, non_blocking=True) for feature in pinned]


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def _copy_event_key() -> str:
    return load(upstream.Lending).CUDA_IPC_FEATURE_COPY_EVENT_KEY


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index
