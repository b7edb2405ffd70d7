"""Notices a new hook, a replaced module or a moved weight in a tower, cheaply enough for every call.

A tower has some 400 modules and as many tensors, so each test is one loop in C over a list made beforehand.
"""

from collections.abc import Iterable
from operator import getitem
from typing import Any

import torch
from torch import nn


class Weights:
    """Where the tensors of `modules` are. Their values may change."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        places = [
            (holder, name)
            for module in modules
            for holder in (module._parameters, module._buffers, vars(module))
            for name, value in holder.items()
            if isinstance(value, torch.Tensor) and value.layout == torch.strided
        ]
        self._holders: list[Any] = [holder for holder, _ in places]
        self._names = [name for _, name in places]
        self._addresses = self._read()

    def are_in_place(self) -> bool:
        try:
            return self._read() == self._addresses
        except (KeyError, TypeError):  # one is gone, or no tensor any more
            return False

    def _read(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, map(getitem, self._holders, self._names)))


class Structure:
    """The modules of `root`, their classes and their hooks."""

    def __init__(self, root: Any) -> None:
        self.modules: list[nn.Module] = list(root.modules())
        hooks = [
            hooks for module in self.modules for hooks in (module._forward_hooks, module._forward_pre_hooks)
        ]
        self._unused_hooks = [some for some in hooks if not some]
        self._used_hooks = [some for some in hooks if some]
        self._attributes = list(map(vars, self.modules))  # a wrapper on an instance is one attribute more
        self._children = [module._modules for module in self.modules if module._modules]
        self._children_before = [dict(children) for children in self._children]
        self._classes = list({type(module) for module in self.modules})
        self._before = self._read()

    def is_unchanged(self) -> bool:
        return (
            not any(self._unused_hooks)
            and all(self._used_hooks)
            and self._children == self._children_before
            and self._read() == self._before
        )

    def _read(self) -> tuple[object, ...]:
        forwards = [kind.forward for kind in self._classes]
        return list(map(len, self._attributes)), list(map(type, self.modules)), forwards
