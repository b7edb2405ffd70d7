"""Hands features to the scheduler with fewer copies: a cached one as a hard link, and any other by plain
writes.
"""

import contextlib
import functools
import mmap
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.cache import lifetime, shm
from sglang_vl_fastpath.processor.cache.reaper import SHM
from sglang_vl_fastpath.processor.cache.store import segment_of
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.telemetry.log import logger


def wrap_feature(
    site: Site, value: object, precomputed_hash: int | None = None, *args: object, **options: list | None
) -> object:
    """Returns SGLang's pointer to a feature.

    If the feature must be copied, the cache first makes room for it.
    """
    if isinstance(value, torch.Tensor) and not args:
        file = segment_of(value)
        if file and _receiver_takes_links(site.owner):
            with contextlib.suppress(OSError):  # it has been evicted, but is still mapped for stock to copy
                pointer = _link_to(site.owner, file, value, precomputed_hash)
                unsent = options.get("pending_handles")
                if unsent is not None:
                    unsent.append(pointer)
                return pointer
    values = value if isinstance(value, list | tuple) else [value]
    size = sum(
        tensor.nbytes + mmap.PAGESIZE
        for tensor in values
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu
    )
    for cache in list(lifetime.caches):
        cache.store.make_room(size)
    return site.original(value, precomputed_hash, *args, **options)


def _link_to(
    transport: upstream.Transport, file: Path, value: torch.Tensor, precomputed_hash: int | None
) -> object:
    """Returns a pointer to a new name for the cached file."""
    name = shm.segment_name(transport.make_shm_name)
    shm.link_segment(name, file)
    pointer = object.__new__(transport.ShmPointerMMData)
    _fill_pointer(pointer, name, value, precomputed_hash)
    return pointer


@functools.cache
def _receiver_takes_links(transport: upstream.Transport) -> bool:
    """Returns whether, in a trial, the receiver reads a link, never writes to it, and removes only its own
    name.
    """
    sent = torch.arange(8, dtype=torch.uint8, device="cpu")
    try:
        with tempfile.NamedTemporaryFile(dir=SHM, prefix=".sglang_vl_fastpath-trial-", buffering=0) as file:
            file.write(sent.numpy().tobytes())
            received = _receive(_link_to(transport, Path(file.name), sent, None))
            is_read = received.equal(sent)
            received.zero_()
            if is_read and Path(file.name).read_bytes() == sent.numpy().tobytes():
                return True
    except Exception as error:
        logger.debug("a link to a kept feature cannot be sent: %r", error)
    logger.warning("media_cache copies each hit, since this SGLang's scheduler cannot take a link to it.")
    return False


def init_pointer(site: Site, self: object, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """Writes a feature to a new segment, and makes SGLang's pointer stand for it."""
    is_plain = tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 1
    has_known_arguments = len(args) + len(kwargs) <= 1 and kwargs.keys() <= {"precomputed_hash"}
    if site.patch.takes(
        sys.platform == "linux" and is_plain and has_known_arguments and _pointers_agree(site)
    ):
        _write_feature(self, tensor, *args, **kwargs)
    else:
        site.original(self, tensor, *args, **kwargs)


def _write_feature(pointer: object, tensor: torch.Tensor, precomputed_hash: int | None = None) -> None:
    name = shm.segment_name(upstream.load(upstream.Transport).make_shm_name)
    _fill_pointer(pointer, name, tensor, precomputed_hash)
    shm.write_segment(name, tensor.detach().view(-1).view(torch.uint8).numpy().data)


@functools.cache
def _pointers_agree(site: Site) -> bool:
    """Returns whether, in a trial, our pointer has the fields of SGLang's and a receiver reads the same from
    it.
    """
    sent = torch.arange(6, device="cpu").view(2, 3).bfloat16()
    results = []
    try:
        for build in (site.original, _write_feature):
            pointer = object.__new__(site.owner)
            build(pointer, sent, 7)
            results.append((vars(pointer) | {"shm_name": None}, _receive(pointer).tolist()))
    except OSError:  # /dev/shm is full, which the call itself will report
        return True
    except Exception as error:
        logger.debug("the trial of shared_memory has failed: %r", error)
    if len(results) == 2 and results[0] == results[1]:
        return True
    site.patch.disable("in a trial, SGLang sent a tensor otherwise. Upgrade sglang-vl-fastpath", fatal=True)
    return False


def _receive(pointer: object) -> torch.Tensor:
    """Returns the tensor that a scheduler would get for the pointer."""
    return pickle.loads(pickle.dumps(pointer)).materialize()


def _fill_pointer(pointer: object, name: str, tensor: torch.Tensor, precomputed_hash: int | None) -> None:
    """Makes one of SGLang's pointers stand for `tensor`, in the segment `name`."""
    vars(pointer).update(
        shm_name=name,
        shape=tensor.shape,
        dtype=tensor.dtype,
        precomputed_hash=precomputed_hash,
        tensor=None,
        _shm_handle=None,
        _materialization_error=None,
    )
