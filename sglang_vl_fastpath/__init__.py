"""A shorter time to first token for Qwen-VL and GLM-V on SGLang. Importing this turns the patches on."""

import os
from typing import TYPE_CHECKING, Any

from sglang_vl_fastpath.catalog import engines
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.engine import Status
from sglang_vl_fastpath.patcher.settings import STRICT, VARIABLE, wants_strict

if TYPE_CHECKING:
    from sglang_vl_fastpath.ops import compute_cu_seqlens_from_grid_numpy

__version__ = engines.VERSION
__all__ = ["Status", "apply", "compute_cu_seqlens_from_grid_numpy", "revert", "status"]

_engine, _reports = engines.patching, engines.reporting


def apply(setting: str | None = None) -> None:
    """Turn on the patches that `setting` selects, here and in processes spawned from now on.

    The default is the value of SGLANG_VL_FASTPATH, or `on`. A patch whose SGLang module has not been
    imported yet is applied when it is. Raises ValueError, and changes nothing, on an unknown word.
    """
    chosen = os.environ.get(VARIABLE, "") if setting is None else setting
    _engine.apply(chosen)
    is_strict = bool(_engine.selected) and wants_strict(chosen)
    has_any = any(row.state in ("pending", "applied") for row in status())
    _reports.apply(STRICT if is_strict else "on" if has_any else "off")
    # Also after revert(): a child that imports the main module again would turn everything back on.
    if _engine.selected or setting is not None:
        children.call_on_start(apply, chosen)
    else:
        children.forget()


def revert() -> None:
    """Put back the very objects that were there before `apply`."""
    apply("off")


def status() -> list[Status]:
    """Every patch with its state in this process, and how often its fast path has run."""
    return _engine.status()


def __getattr__(name: str) -> Any:
    # On demand, because the ops import torch.
    if name == "compute_cu_seqlens_from_grid_numpy":
        from sglang_vl_fastpath.ops import compute_cu_seqlens_from_grid_numpy

        return compute_cu_seqlens_from_grid_numpy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


apply()
