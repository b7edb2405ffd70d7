from torch.utils._python_dispatch import TorchDispatchMode

_VIEWS_IN_ALL_BUT_NAME = {"_unsafe_view", "lift_fresh"}


class TorchCalls(TorchDispatchMode):
    """Lists the torch operators that run, views aside."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not function.is_view and name not in _VIEWS_IN_ALL_BUT_NAME:
            self.names.append(name)
        return function(*args, **(kwargs or {}))
