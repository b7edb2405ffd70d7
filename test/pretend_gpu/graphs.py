"""CUDA graphs. A capture records each kernel with the addresses that it was given, and leaves no result.

A replay runs those kernels on whatever lies at the addresses by then, and none of the Python that launched
them. Where a card would read freed memory in silence, this raises.
"""

import contextlib
import threading
import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pretend_gpu import ledger
from pretend_gpu.nested import replaced

_GARBAGE = 0xFF  # NaN in every float type
_state = threading.local()


class _Block:
    """One allocation. Those of the pool belong to the graph, and the others to whoever keeps them alive."""

    def __init__(self, storage, in_pool):
        self.alive, self.in_pool = weakref.ref(storage), in_pool
        self.address, self.size = storage.data_ptr(), storage.nbytes()

    def storage(self):
        found = self.alive()
        if found is not None and found.data_ptr() == self.address:
            return found
        if self.in_pool:
            return torch.UntypedStorage(self.size).fill_(_GARBAGE)
        raise RuntimeError("the graph uses memory that has been freed since its capture")


@dataclass
class _Pointer:
    block: _Block
    dtype: torch.dtype
    geometry: tuple


class Pool(list):
    """The blocks of all graphs that share it. Any of those graphs may overwrite any of them."""

    def spoil(self):
        self[:] = [block for block in self if block.alive() is not None]
        for block in self:
            block.storage().fill_(_GARBAGE)


class Graph:
    def __init__(self):
        self.steps, self.pool = [], None

    def replay(self):
        ledger.note_launch([])
        storages = {}

        def tensor(pointer):
            if pointer.block not in storages:
                storages[pointer.block] = pointer.block.storage()
            return torch.empty(0, dtype=pointer.dtype).set_(storages[pointer.block], *pointer.geometry)

        with _disable_current_modes(), torch.no_grad(), _while("is_replaying", True):
            self.pool.spoil()
            for function, arguments, outputs in self.steps:
                args, kwargs = replaced(_Pointer, tensor, arguments)
                for output, values in zip(outputs, ledger.tensors_in(function(*args, **kwargs)), strict=True):
                    if not tensor(output).is_set_to(values):
                        tensor(output).copy_(values)


class _Recording:
    def __init__(self, graph):
        self.graph, self.blocks, self.saved = graph, weakref.WeakKeyDictionary(), []

    def run(self, function, args, kwargs):
        """The call runs for its result's shape. `undo` takes back what it wrote."""
        arguments = replaced(torch.Tensor, self._given, (args, kwargs))
        result = function(*args, **kwargs)
        outputs = [self._pointer(tensor, in_pool=True) for tensor in ledger.tensors_in(result)]
        self.graph.steps.append((function, arguments, outputs))
        return result

    def undo(self):
        for storage, contents in self.saved:
            storage.copy_(contents)
        self.graph.pool.spoil()

    def update(self, events):
        """Hears from the ledger what each call has cost."""
        for refused in ("syncs", "pageable uploads"):
            if events.get(refused):
                raise RuntimeError(f"operation not permitted when stream is capturing: {refused}")

    def _given(self, tensor):
        if tensor.untyped_storage() not in self.blocks:
            if not tensor.dim():  # a kernel takes a host's scalar by value
                return tensor.clone()
            self.saved.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        return self._pointer(tensor, in_pool=False)

    def _pointer(self, tensor, in_pool):
        if (storage := tensor.untyped_storage()) not in self.blocks:
            self.blocks[storage] = _Block(storage, in_pool)
            self.graph.pool += [self.blocks[storage]] * in_pool
        return _Pointer(
            self.blocks[storage], tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        )


@contextlib.contextmanager
def _while(name, value):
    setattr(_state, name, value)
    try:
        yield
    finally:
        delattr(_state, name)


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    graph.pool, recording = Pool() if pool is None else pool, _Recording(graph)
    try:
        with ledger.diverted(recording), _while("recording", recording):
            yield
    finally:
        with _disable_current_modes():
            recording.undo()


def is_capturing():
    return hasattr(_state, "recording")


def is_replaying():
    return hasattr(_state, "is_replaying")


def run(function, args, kwargs):
    """One kernel, on the tensors that hold the values."""
    return _state.recording.run(function, args, kwargs) if is_capturing() else function(*args, **kwargs)


def _synchronize(device=None):
    if is_capturing():
        _state.recording.update({"syncs": 1})


def install():
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=Pool,
        is_current_stream_capturing=is_capturing,
        synchronize=_synchronize,
    )
