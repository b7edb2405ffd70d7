"""Hands features to the scheduler with plain writes to shared memory."""

import sys

import torch

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.shared_memory import segment_name, write_segment


def share(site: Site, self: object, tensor: torch.Tensor, precomputed_hash: int | None = None) -> None:
    is_plain = tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 1
    if not site.patch.takes(sys.platform == "linux" and is_plain):
        return site.original(self, tensor, precomputed_hash)
    name = segment_name(sys.modules[site.owner.__module__].make_shm_name)
    describe(self, name, tensor, precomputed_hash)
    write_segment(name, tensor.detach().view(-1).view(torch.uint8).numpy().data)


def describe(pointer: object, name: str, tensor: torch.Tensor, precomputed_hash: int | None) -> None:
    """Make one of SGLang's pointers stand for `tensor`, in the segment `name`."""
    vars(pointer).update(dict.fromkeys(("tensor", "_shm_handle", "_materialization_error")))
    vars(pointer).update(
        shm_name=name, shape=tensor.shape, dtype=tensor.dtype, precomputed_hash=precomputed_hash
    )
