import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_VIEWS_IN_ALL_BUT_NAME = {"_unsafe_view", "lift_fresh"}


class TorchCalls(TorchDispatchMode):
    """Lists the torch operators that run, views aside."""

    def __init__(self, larger_than=None):
        super().__init__()
        self.larger_than = larger_than  # elements in the first argument
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        counts = self.larger_than is None or (torch.is_tensor(args[0]) and args[0].numel() > self.larger_than)
        if counts and not function.is_view and name not in _VIEWS_IN_ALL_BUT_NAME:
            self.names.append(name)
        return function(*args, **(kwargs or {}))


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at one time."""

    def __init__(self, on_gpu=False):
        super().__init__()
        self.peak, self._alive, self._on_gpu = 0, weakref.WeakSet(), on_gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and torch.is_tensor(result) and (result.is_cuda or not self._on_gpu):
            self._alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result
