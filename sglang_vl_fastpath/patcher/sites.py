"""Puts an adapter in a function's place, and takes it out again."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sglang_vl_fastpath.patcher import live
from sglang_vl_fastpath.patcher.applied import AppliedPatch


class Site:
    """One replaced function. Its adapter gets the site as first argument."""

    def __init__(self, patch: AppliedPatch, owner: Any, name: str, adapter: Callable[..., Any]) -> None:
        self.patch, self.owner, self.name = patch, owner, name
        self.before = vars(owner).get(name)  # None for an inherited method
        self.original = live.function_of(self.before) if self.before else self._inherited

        @functools.wraps(getattr(owner, name))
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A reference to the wrapper can outlive revert().
            return adapter(self, *args, **kwargs) if patch.installed else self.original(*args, **kwargs)

        self._wrapper = wrapper
        self._after: object = wrapper
        if isinstance(self.before, staticmethod | classmethod):
            self._after = type(self.before)(wrapper)
        live.replaced[wrapper] = self.before

    def _inherited(self, instance: Any, *args: Any, **kwargs: Any) -> Any:
        # Looked up on every call, so that a later hook on the base class keeps working.
        return getattr(super(self.owner, instance), self.name)(*args, **kwargs)

    def install(self) -> None:
        setattr(self.owner, self.name, self._after)
        if isinstance(self.owner, ModuleType):
            _rebind(self.original, self._wrapper)

    def remove(self) -> None:
        if isinstance(self.owner, ModuleType):
            _rebind(self._wrapper, self.original)
        elif vars(self.owner).get(self.name) is not self._after:
            return  # someone has wrapped it since; their hook stays, and ours passes calls through
        elif self.before is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.before)


def _rebind(old: Any, new: Any) -> None:
    """Follow `from module import name` into the modules of the package that defines the function."""
    kind: Any = type(old)
    for module in _modules_of(old.__module__.partition(".")[0], tuple(sys.modules)):
        names = vars(module)
        for name in (old.__name__, *_aliases(module, len(names), kind)):
            if names.get(name) is old:
                names[name] = new


@functools.cache
def _aliases(module: ModuleType, _size: int, kind: type) -> list[str]:
    """The names under which it has functions that are called otherwise. A further import changes its size."""
    names = list(vars(module).items())
    return [name for name, value in names if type(value) is kind and getattr(value, "__name__", "") != name]


@functools.lru_cache(maxsize=2)
def _modules_of(package: str, _loaded: tuple[str, ...]) -> list[ModuleType]:
    """Looked for again whenever another module has been loaded."""
    found = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package)
    return [module for module in found if isinstance(module, ModuleType)]
