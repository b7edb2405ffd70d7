"""Looks at loaded code: where a target is, and whether someone else has replaced it."""

import inspect
import sys
import weakref
from pathlib import Path
from typing import Any

# Each of our wrappers, and what its owner held before. Not an attribute on the wrapper, since
# functools.wraps would copy that to someone else's hook.
replaced: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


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
    while inspect.isfunction(function_of(value)) and function_of(value) in replaced:
        value = replaced[function_of(value)]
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


def function_of(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value
