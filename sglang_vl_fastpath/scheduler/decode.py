"""Computes M-RoPE's positions for a decode step: each request's length, plus the offset from its media."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream

_READ = "fastpath_positions"  # the attribute of a request's media that keeps its `_Read`


class _Read(NamedTuple):
    """What was read from a request's two tensors, so that no decode step reads them again."""

    table: torch.Tensor | None
    delta_tensor: torch.Tensor
    table_length: int
    delta: int


def positions(site: Site, self: upstream.ForwardBatch, model_runner: object, batch: upstream.Batch) -> None:
    """Sets the positions of a plain decode step."""
    execution: upstream.Execution = load(upstream.Context).get_exec()
    deltas = _deltas(batch.multimodal_inputs, self.seq_lens_cpu.tolist())
    if deltas is None or execution.deterministic.rl_on_policy_target is not None:
        site.patch.count_fallback()
        return site.original(self, model_runner, batch)
    site.patch.count_fast()
    # The lengths on the device, as in stock: under the overlap scheduler the host's may lag.
    self.mrope_positions = _offsets(deltas, -1, self.seq_lens.device) + self.seq_lens


def speculative(
    site: Site,
    self: upstream.ForwardBatch,
    model_runner: object,
    batch: upstream.Batch,
    seq_positions: torch.Tensor | None = None,
) -> None:
    """Sets the positions of a step that drafts or verifies the same number of tokens for each request."""
    given = batch.spec_info.positions if seq_positions is None else seq_positions
    is_ragged = seq_positions is None and getattr(self, "ragged_verify_layout", None) is not None
    count = len(self.seq_lens)
    deltas = _deltas(batch.multimodal_inputs, [math.inf] * count) or ()
    if not site.patch.takes(bool(deltas) and not is_ragged and given.numel() % count == 0):
        return site.original(self, model_runner, batch, seq_positions)
    offsets = _offsets(deltas, 0, given.device)[..., None]
    self.mrope_positions = (offsets + given.reshape(count, -1)).flatten(1)


def _deltas(inputs: list[upstream.Inputs | None] | None, lengths: Sequence[float]) -> tuple[int, ...] | None:
    """Returns each request's offset. Returns None without media, or if a position is still in its table."""
    if not inputs or not any(inputs) or len(inputs) != len(lengths):
        return None
    deltas: list[int] = []
    for request, length in zip(inputs, lengths):
        if request is None:
            deltas.append(0)
            continue
        table = request.mrope_positions
        delta = request.mrope_position_delta
        read = vars(request).get(_READ)
        if read is None or read.table is not table or read.delta_tensor is not delta:
            if delta is None or not delta.is_cpu:
                return None
            read = _Read(table, delta, 0 if table is None else table.shape[1], int(delta.item()))
            vars(request)[_READ] = read
        if read.table_length >= length:
            return None
        deltas.append(read.delta)
    return tuple(deltas)


@functools.lru_cache(maxsize=8)  # the next step mostly has the same requests; pipeline stages take turns
def _offsets(deltas: tuple[int, ...], shift: int, device: torch.device) -> torch.Tensor:
    """Returns the shifted offsets on the device, once for each of M-RoPE's three axes."""
    host = torch.empty((3, len(deltas)), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    host.numpy()[:] = np.add(deltas, shift)
    return host.to(device, non_blocking=True)
