"""Counts what torch asks of a GPU, pretend or real. On a real one it misses kernels outside torch."""

import contextlib
import math
import threading
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pretend_gpu.nested import replaced

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"}
_FREE |= {"_unsafe_view", "detach", "lift_fresh", "record_stream", "is_pinned", "_local_scalar_dense"}
_SYNCS = {"_local_scalar_dense", "nonzero", "_unique2", "unique_consecutive", "equal", "masked_select"}
_GATHERS = {"index", "index_select", "embedding", "_embedding_bag", "_embedding_bag_forward_only"}

_open = []


@contextlib.contextmanager
def counting():
    """A Counter of `launches`, `bytes`, `transfers`, `syncs` and `pageable uploads`, from new threads too."""
    counts = Counter()
    _open.append(counts)
    try:
        with _Watcher(), in_new_threads(_Watcher):
            yield counts
    finally:
        _open.pop()


@contextlib.contextmanager
def diverted(listener):
    """Tells `listener.update` in place of the counters, as for work that is captured and does not run."""
    counters, _open[:] = _open[:], [listener]
    try:
        with _Watcher():
            yield
    finally:
        _open[:] = counters


@contextlib.contextmanager
def in_new_threads(context):
    """Torch's modes belong to one thread."""
    start = threading.Thread._bootstrap_inner

    def within(thread):
        run = thread.run

        def wrapped():
            with context():
                run()

        thread.run = wrapped
        start(thread)

    threading.Thread._bootstrap_inner = within
    try:
        yield
    finally:
        threading.Thread._bootstrap_inner = start


def tensors_in(*values):
    found = []
    replaced(torch.Tensor, found.append, values)
    return found


def note_launch(tensors):
    _note({"launches": 1, "bytes": sum(map(_size, tensors))})


def _note(events):
    for counts in _open:
        counts.update(events)


def _size(tensor):
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride()) if step)


def _note_transfer(source, target, blocking):
    is_pageable = target.is_cuda and not source.is_pinned()
    _note({"transfers": 1, "syncs": int(blocking), "pageable uploads": int(is_pageable)})
    _note({"bytes": _size(source), "bytes up" if target.is_cuda else "bytes down": _size(source)})


class _Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name, given, made = op.overloadpacket.__name__, tensors_in(args, kwargs), tensors_in(result)
        if not any(tensor.is_cuda for tensor in given + made):
            return result
        if name in ("_to_copy", "copy_") and given[-1].is_cuda != made[0].is_cuda:
            _note_transfer(given[-1], made[0], not (kwargs.get("non_blocking") or any(args[2:3])))
            return result
        for index in given[1:] if name in ("index", "index_put_") else ():
            if index.is_cpu and index.dim():
                _note_transfer(index, given[0], blocking=True)
        needs_a_size = name == "repeat_interleave" and kwargs.get("output_size") is None
        _note({"syncs": int(name in _SYNCS or needs_a_size)})
        if not op.is_view and name not in _FREE:
            if name in _GATHERS:  # reads no more of its source than it writes
                given, made = [min(given[0], made[0], key=_size), *given[1:]], made[:1]
            note_launch([one for one in given if one is not kwargs.get("out")] + made)
        return result
