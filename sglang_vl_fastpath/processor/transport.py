"""Hands features to the scheduler with plain writes to shared memory."""

import functools
import pickle
import sys
from typing import Any

import torch

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.shared_memory import segment_name, write_segment


def share(site: Site, self: object, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    is_plain = tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 1
    is_known = len(args) + len(kwargs) <= 1 and kwargs.keys() <= {"precomputed_hash"}
    if not site.patch.takes(sys.platform == "linux" and is_plain and is_known and _passes_its_trial(site)):
        return site.original(self, tensor, *args, **kwargs)
    _write(self, tensor, *args, **kwargs)


def _write(pointer: object, tensor: torch.Tensor, precomputed_hash: int | None = None) -> None:
    name = segment_name(load(upstream.Transport).make_shm_name)
    describe(pointer, name, tensor, precomputed_hash)
    write_segment(name, tensor.detach().view(-1).view(torch.uint8).numpy().data)


@functools.cache
def _passes_its_trial(site: Site) -> bool:
    """Our pointer must have the fields of SGLang's, and a receiver must read the same tensor from it."""
    sent = torch.arange(6, device="cpu").view(2, 3).bfloat16()
    found: list[object] = []
    try:
        for build in (site.original, _write):
            build(pointer := object.__new__(site.owner), sent, 7)
            fields = vars(pointer) | {"shm_name": None}
            found.append((fields, pickle.loads(pickle.dumps(pointer)).materialize().tolist()))
    except OSError:  # /dev/shm is full, which the call itself will report
        return True
    except Exception as error:
        found.append(error)
    if found != [found[0]] * 2:
        site.patch.warn("in a trial, SGLang sent a tensor otherwise. Upgrade sglang-vl-fastpath")
    return found == [found[0]] * 2


def describe(pointer: object, name: str, tensor: torch.Tensor, precomputed_hash: int | None) -> None:
    """Make one of SGLang's pointers stand for `tensor`, in the segment `name`."""
    vars(pointer).update(dict.fromkeys(("tensor", "_shm_handle", "_materialization_error")))
    vars(pointer).update(
        shm_name=name, shape=tensor.shape, dtype=tensor.dtype, precomputed_hash=precomputed_hash
    )
