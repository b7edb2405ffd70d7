"""Reaches every process that `multiprocessing` spawns, whatever the main module is.

A `Process` copies its parent's `_config` and is pickled into the child. An entry there therefore runs
in the child as it is unpickled, before the child's target does.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

_KEY = "sglang_vl_fastpath"
_passed_on: str | None = None
inherited: str | None = None  # the argument that this process got from its parent


class _Call:
    def __init__(self, function: Callable[[str], None], argument: str) -> None:
        self.call = (function, argument)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self.call


def _arrive(function: Callable[[str], None], argument: str) -> _Call:
    global inherited
    inherited = argument
    function(argument)
    return _Call(function, argument)  # becomes part of the child's own config, for its children


def call_on_start(function: Callable[[str], None], argument: str) -> None:
    global _passed_on
    _passed_on = argument
    _config()[_KEY] = _Call(function, argument)


def forget() -> None:
    global _passed_on
    _passed_on = None
    if "multiprocessing" in sys.modules:
        _config().pop(_KEY, None)


def notes() -> dict[str, object]:
    """What this process has learnt, and the processes that it starts from now on will know too."""
    return _config().setdefault(f"{_KEY} notes", {})


def _config() -> dict[str, Any]:
    import multiprocessing

    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


def _forked() -> None:
    global inherited
    inherited = _passed_on


os.register_at_fork(after_in_child=_forked)
