"""M-RoPE for one decode step: each request's length, plus an offset that its media gave it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream

_NOTE = "fastpath_positions"  # on a request's media: what was read from its two tensors


def positions(site: Site, self: upstream.ForwardBatch, model_runner: object, batch: upstream.Batch) -> None:
    execution: upstream.Execution = load(upstream.Context).get_exec()
    deltas = _deltas(batch.multimodal_inputs, self.seq_lens_cpu.tolist())
    if deltas is None or execution.deterministic.rl_on_policy_target is not None:
        site.patch.left()
        return site.original(self, model_runner, batch)
    site.patch.ran()
    # The lengths on the device, as in stock: under the overlap scheduler the host's may lag.
    self.mrope_positions = _offsets(deltas, -1, self.seq_lens.device) + self.seq_lens


def speculative(
    site: Site,
    self: upstream.ForwardBatch,
    model_runner: object,
    batch: upstream.Batch,
    seq_positions: torch.Tensor | None = None,
) -> None:
    """A step that drafts or verifies the same number of tokens for each request."""
    given = batch.spec_info.positions if seq_positions is None else seq_positions
    is_ragged = seq_positions is None and getattr(self, "ragged_verify_layout", None) is not None
    count = len(self.seq_lens)
    deltas = _deltas(batch.multimodal_inputs, [math.inf] * count) or ()
    if not site.patch.takes(bool(deltas) and not is_ragged and given.numel() % count == 0):
        return site.original(self, model_runner, batch, seq_positions)
    self.mrope_positions = (_offsets(deltas, 0, given.device)[..., None] + given.reshape(count, -1)).flatten(
        1
    )


def _deltas(inputs: list[upstream.Inputs | None] | None, lengths: Sequence[float]) -> tuple[int, ...] | None:
    """None for a batch without media, and for one in which a request's position is still in its table."""
    if not inputs or not any(inputs) or len(inputs) != len(lengths):
        return None
    deltas: list[Any] = []
    for request, length in zip(inputs, lengths):
        if request is None:
            deltas.append(0)
            continue
        table, delta, note = request.mrope_positions, request.mrope_position_delta, vars(request).get(_NOTE)
        if note is None or note[0] is not table or note[1] is not delta:
            if delta is None or not delta.is_cpu:
                return None
            note = vars(request)[_NOTE] = (table, delta, 0 if table is None else table.shape[1], delta.item())
        if note[2] >= length:
            return None
        deltas.append(note[3])
    return tuple(deltas)


@functools.lru_cache(maxsize=8)  # the next step mostly has the same requests; pipeline stages take turns
def _offsets(deltas: tuple[int, ...], shift: int, device: torch.device) -> torch.Tensor:
    host = torch.empty((3, len(deltas)), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    host.numpy()[:] = np.add(deltas, shift)
    return host.to(device, non_blocking=True)
