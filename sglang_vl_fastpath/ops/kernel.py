"""Compiled kernels, built at a moment of the caller's choosing so that no request waits for a compiler."""

import contextlib
import importlib
import logging
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

logger = logging.getLogger("sglang_vl_fastpath")


class Kernel:
    """The kernel in `kernels/<name>.py`, in its variants. Nothing is written to the installation."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._variants: dict[tuple[Hashable, ...], Any] = {}
        self._lock = threading.Lock()

    def is_built(self, *variant: Hashable) -> bool:
        return self._variants.get(variant) is not None

    def build(self, *variant: Hashable) -> Any:
        """The compiled variant, or None, with one warning, if it cannot be built here."""
        if variant not in self._variants:
            with self._lock:
                if variant not in self._variants:
                    self._variants[variant] = self._try_compile(variant)
        return self._variants[variant]

    def _try_compile(self, variant: tuple[Hashable, ...]) -> Any:
        try:
            return importlib.import_module(f"{__package__}.kernels.{self._name}").compile_kernel(*variant)
        except Exception as error:
            logger.warning("cannot build the %s kernel, so plain torch serves: %r", self._name, error)
            return None


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever its arguments are on."""
    elsewhere = tensor.is_cuda and tensor.device.index != torch.cuda.current_device()
    return torch.cuda.device(tensor.device) if elsewhere else contextlib.nullcontext()


def is_dense(tensor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """Kernels take bare addresses, so every tensor passes this check first."""
    return (
        tensor.shape == shape and tensor.dtype == dtype and tensor.device == device and tensor.is_contiguous()
    )


def claim_outputs(written: Mapping[str, torch.Tensor], read: Mapping[str, torch.Tensor | None]) -> None:
    """Refuse what a kernel would get wrong in silence, and tell autograd that `written` changes."""
    named = [(name, tensor) for name, tensor in (*written.items(), *read.items()) if tensor is not None]
    for place, (name, tensor) in enumerate(named):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} needs a gradient, and this op has none. Call it under torch.no_grad()")
        for other_name, other in named[: min(place, len(written))]:
            if overlap(tensor, other):
                raise ValueError(f"{other_name} and {name} must not share memory")
    for tensor in written.values():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = a.data_ptr(), b.data_ptr()
    return first < second + _extent(b) and second < first + _extent(a)


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.itemsize * (1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())))
