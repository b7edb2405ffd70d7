"""Runs a function once a module has been imported."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any


class _Tripwire:
    """Finds nothing. It puts off importing wrapt, which is slow, until the watched package is imported."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[tuple[str, Callable[[], None]]]] = {}

    def find_spec(self, name: str, *_: Any) -> None:
        for module, function in self.waiting.pop(name, ()):
            _register(module, function)


_tripwire = _Tripwire()


def after_import(module: str, function: Callable[[], None]) -> None:
    package = module.partition(".")[0]
    if package in sys.modules or package == module:
        _register(module, function)
        return
    _tripwire.waiting.setdefault(package, []).append((module, function))
    if _tripwire not in sys.meta_path:
        sys.meta_path.insert(0, _tripwire)


def folder_of(package: str) -> str | None:
    """Looks without importing, and so without setting off the tripwire."""
    waiting = _tripwire.waiting.pop(package, None)
    try:
        spec = importlib.util.find_spec(package)
    finally:
        if waiting:
            _tripwire.waiting[package] = waiting
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _register(module: str, function: Callable[[], None]) -> None:
    import wrapt

    wrapt.register_post_import_hook(lambda _: function(), module)
