"""Reaches every process that `multiprocessing` spawns, whatever the main module is.

A `Process` copies its parent's `_config` and is pickled into the child. An entry there therefore runs
in the child as it is unpickled, before the child's target does.
"""

import sys
from collections.abc import Callable
from typing import Any

_KEY = "sglang_vl_fastpath"


class _Call:
    def __init__(self, function: Callable[[str], None], argument: str) -> None:
        self.call = (function, argument)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self.call


def _arrive(function: Callable[[str], None], argument: str) -> _Call:
    function(argument)
    return _Call(function, argument)  # becomes part of the child's own config, for its children


def call_on_start(function: Callable[[str], None], argument: str) -> None:
    _config()[_KEY] = _Call(function, argument)


def forget() -> None:
    if "multiprocessing" in sys.modules:
        _config().pop(_KEY, None)


def _config() -> dict[str, Any]:
    import multiprocessing

    return multiprocessing.current_process()._config  # type: ignore[attr-defined]
