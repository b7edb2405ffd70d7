"""Hands features to the scheduler with plain writes to shared memory."""

import os
import sys
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import torch

from sglang_vl_fastpath.patcher.sites import Site


def share(site: Site, self: Any, tensor: torch.Tensor, precomputed_hash: Any = None) -> None:
    is_plain = tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 1
    if sys.platform != "linux" or not is_plain or not site.patch.ready():
        return site.original(self, tensor, precomputed_hash)
    site.patch.ran()
    vars(self).update(dict.fromkeys(("tensor", "_shm_handle", "_materialization_error")))
    vars(self).update(shape=tensor.shape, dtype=tensor.dtype, precomputed_hash=precomputed_hash)
    name = sys.modules[site.owner.__module__].make_shm_name("mm")
    self.shm_name = _write_segment(name, tensor.detach().view(-1).view(torch.uint8).numpy().data)


def _write_segment(name: str, data: memoryview) -> str:
    """Through a mapping, every page would be zeroed and then faulted in. A full /dev/shm is an OSError."""
    segment = SharedMemory(name, create=True, size=len(data))
    try:
        while data:
            data = data[os.write(segment._fd, data) :]  # type: ignore[attr-defined]
    except BaseException:
        segment.unlink()
        raise
    finally:
        segment.close()
    return segment.name
