"""Sends a kept feature to the scheduler as a hard link, and gives way when other features need the room."""

import contextlib
import mmap

import torch

from sglang_vl_fastpath.media.cache.store import segment_of
from sglang_vl_fastpath.media.shared_memory import link_segment
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches.frontend.cache.lifetime import caches
from sglang_vl_fastpath.patches.frontend.transport import describe


def wrap(
    site: Site, value: object, precomputed_hash: int | None = None, *args: object, **options: list | None
) -> object:
    if isinstance(value, torch.Tensor) and not args and (file := segment_of(value)):
        # If it has been evicted, its pages are still mapped for stock to copy.
        with contextlib.suppress(OSError):
            link_segment(name := site.owner.make_shm_name("mm"), file)
            pointer = object.__new__(site.owner.ShmPointerMMData)
            describe(pointer, name, value, precomputed_hash)
            if (unsent := options.get("pending_handles")) is not None:
                unsent.append(pointer)
            return pointer
    tensors = [
        one
        for one in (value if isinstance(value, list | tuple) else [value])
        if isinstance(one, torch.Tensor)
    ]
    for cache in list(caches):
        cache.store.make_room(sum(one.nbytes + mmap.PAGESIZE for one in tensors if one.is_cpu))
    return site.original(value, precomputed_hash, *args, **options)
