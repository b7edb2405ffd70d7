"""Notices a new hook, a replaced module or a moved weight in a tower, cheaply enough for every call.

A tower has some 400 modules and as many tensors, so each test is one loop in C over a list made beforehand.
"""

from collections.abc import Iterable
from inspect import isfunction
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


class Methods:
    """The methods of the classes of `modules`, and the objects that do the arithmetic of SGLang's layers."""

    def __init__(self, modules: list[nn.Module]) -> None:
        layers = [vars(module) for module in modules if vars(module).get("quant_method") is not None]
        kinds = {*map(type, modules), *(type(layer["quant_method"]) for layer in layers)}
        owners = {base for kind in kinds for base in kind.__mro__} - {*nn.Module.__mro__}
        self._classes = list(map(vars, owners))
        places: list[tuple[Any, str]] = [(layer, "quant_method") for layer in layers]
        places += [(names, name) for names in self._classes for name in names if isfunction(names[name])]
        self._holders, self._names = [holder for holder, _ in places], [name for _, name in places]
        self._before = self._read()

    def are_unchanged(self) -> bool:
        try:
            return self._read() == self._before
        except KeyError:
            return False

    def _read(self) -> tuple[object, ...]:
        return list(map(getitem, self._holders, self._names)), list(map(len, self._classes))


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
        self.methods = Methods(self.modules[1:])  # those of `root` itself are its caller's matter
        self._before = self._read()

    def is_unchanged(self) -> bool:
        return (
            not any(self._unused_hooks)
            and all(self._used_hooks)
            and self._children == self._children_before
            and self._read() == self._before
            and self.methods.are_unchanged()
        )

    def _read(self) -> tuple[object, ...]:
        return list(map(len, self._attributes)), list(map(type, self.modules))
