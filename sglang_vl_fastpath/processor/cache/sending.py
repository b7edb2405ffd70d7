"""Sends a kept feature to the scheduler as a hard link, and gives way when other features need the room."""

import contextlib
import functools
import mmap
import pickle
import tempfile
from pathlib import Path

import torch

from sglang_vl_fastpath.patcher.log import logger
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.cache.lifetime import caches
from sglang_vl_fastpath.processor.cache.store import segment_of
from sglang_vl_fastpath.processor.shared_memory import SHM, link_segment, segment_name
from sglang_vl_fastpath.processor.transport import describe


def wrap(
    site: Site, value: object, precomputed_hash: int | None = None, *args: object, **options: list | None
) -> object:
    if isinstance(value, torch.Tensor) and not args and (file := segment_of(value)) and _can_link(site.owner):
        # If it has been evicted, its pages are still mapped for stock to copy.
        with contextlib.suppress(OSError):
            pointer = _linked(site.owner, file, value, precomputed_hash)
            unsent = options.get("pending_handles")
            if unsent is not None:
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


def _linked(
    transport: upstream.Transport, file: Path, value: torch.Tensor, precomputed_hash: int | None
) -> object:
    link_segment(name := segment_name(transport.make_shm_name), file)
    pointer = object.__new__(transport.ShmPointerMMData)
    describe(pointer, name, value, precomputed_hash)
    return pointer


@functools.cache
def _can_link(transport: upstream.Transport) -> bool:
    """A trial: the receiver must read such a segment, never write to it, and remove only its own name."""
    sent = torch.arange(8, dtype=torch.uint8, device="cpu")
    try:
        with tempfile.NamedTemporaryFile(dir=SHM, prefix=".sglang_vl_fastpath-trial-", buffering=0) as file:
            file.write(sent.numpy().tobytes())
            received = pickle.loads(
                pickle.dumps(_linked(transport, Path(file.name), sent, None))
            ).materialize()
            is_read = received.equal(sent)
            received.zero_()
            if is_read and Path(file.name).read_bytes() == sent.numpy().tobytes():
                return True
    except Exception as error:
        logger.debug("a link to a kept feature cannot be sent: %r", error)
    logger.warning("media_cache copies each hit, since this SGLang's scheduler cannot take a link to it.")
    return False
