"""Puts an adapter in a function's place, and takes it out again."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang_vl_fastpath.patcher.applied import AppliedPatch

# Not an attribute on the wrapper: functools.wraps would copy that to someone else's hook.
_sites: "weakref.WeakKeyDictionary[Any, Site]" = weakref.WeakKeyDictionary()


class Site:
    """One replaced function. Its adapter gets the site as first argument."""

    def __init__(self, patch: "AppliedPatch", owner: Any, name: str, adapter: Callable[..., Any]) -> None:
        self.patch, self.owner, self.name = patch, owner, name
        self.before = vars(owner).get(name)  # None for an inherited method
        self.original = _function(self.before) if self.before else self._inherited

        @functools.wraps(getattr(owner, name))
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A reference to the wrapper can outlive revert().
            return adapter(self, *args, **kwargs) if patch.installed else self.original(*args, **kwargs)

        self._wrapper = wrapper
        self._after = staticmethod(wrapper) if isinstance(self.before, staticmethod) else wrapper
        _sites[wrapper] = self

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


def locate(target: str) -> tuple[Any, str]:
    """The loaded module or class that holds `target` (None if there is none), and its name there."""
    module, _, qualified_name = target.partition(":")
    *path, name = qualified_name.split(".")
    owner = sys.modules.get(module)
    for part in path:
        owner = getattr(owner, part, None)
    return owner, name


def beneath_ours(owner: Any, name: str) -> Any:
    """What `owner` would hold under `name` without our own patches."""
    value = vars(owner).get(name)
    while inspect.isfunction(_function(value)) and (site := _sites.get(_function(value))):
        value = site.before
    return value


def is_as_defined(value: Any, file: Path, qualified_name: str, decorators: int) -> bool:
    """Whether `value` is the definition in `file`, under no more wrappers than its own decorators."""
    if isinstance(value, type):
        return value.__qualname__ == qualified_name
    for _ in range(decorators + 1):
        code = getattr(value, "__code__", None)
        if code and code.co_qualname == qualified_name and Path(code.co_filename).name == file.name:
            return True
        value = getattr(value, "__wrapped__", None)
    return False


def _function(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod) else value


def _rebind(old: Any, new: Any) -> None:
    """Follow `from module import name` into the modules of the package that defines the function."""
    for names in _namespaces(old.__module__.partition(".")[0]):
        for name in [name for name, value in list(names.items()) if value is old]:
            names[name] = new


def _namespaces(package: str) -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and isinstance(module, ModuleType):
            yield vars(module)
