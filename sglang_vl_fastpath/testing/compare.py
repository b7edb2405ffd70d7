"""What `exact` and `rounding` mean, as checks that raise AssertionError."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

FLOAT32_BOUND = 1e-5
HALF_PRECISION_BOUND = 1.1
_HASHES = ("hash", "identity", "pad_value", "pad_values")


def assert_identical(ours: Any, stock: Any, where: str = "result", strides: bool = False) -> None:
    """Equal in structure, type, shape, device and every bit."""
    _require(type(ours) is type(stock), where, f"is a {type(ours).__name__}, not a {type(stock).__name__}")
    if isinstance(stock, torch.Tensor):
        forms = [(t.dtype, tuple(t.shape), t.device, t.stride() if strides else None) for t in (ours, stock)]
        _require(forms[0] == forms[1], where, f"is {forms[0]}, not {forms[1]}")
        _require(torch.equal(_bits(ours), _bits(stock)), where, "has other values")
    elif isinstance(stock, np.ndarray):
        _require(ours.dtype == stock.dtype and np.array_equal(ours, stock), where, "has other values")
    elif dataclasses.is_dataclass(stock):
        assert_identical(vars(ours), vars(stock), where, strides)
    elif isinstance(stock, Mapping):
        _require(ours.keys() == stock.keys(), where, f"has the keys {list(ours)}, not {list(stock)}")
        for key in stock:
            assert_identical(ours[key], stock[key], f"{where}.{key}", strides)
    elif isinstance(stock, list | tuple):
        _require(len(ours) == len(stock), where, f"has {len(ours)} entries, not {len(stock)}")
        for index, pair in enumerate(zip(ours, stock)):
            assert_identical(*pair, f"{where}[{index}]", strides)
    else:
        _require(ours == stock, where, f"is {ours!r}, not {stock!r}")


def assert_same_media(ours: Any, stock: Any) -> None:
    """For results of `Processor.prepared`, or lists of them, whose hashes `byte_pixels` may have changed.

    All else is identical, and two items share a hash only if they do in stock.
    """
    hashes: list[list[Any]] = [[], []]

    def apart(result: Any, found: list[Any]) -> Any:
        if isinstance(result, list | tuple):
            return [apart(one, found) for one in result]
        if not isinstance(result, Mapping):
            return result
        found += [tuple(item[name] for name in _HASHES) for item in result["items"]]
        return {**result, "items": [{**item, **dict.fromkeys(_HASHES)} for item in result["items"]]}

    assert_identical(apart(ours, hashes[0]), apart(stock, hashes[1]))
    pairs = set(zip(*hashes))
    _require(len(pairs) == len(set(hashes[0])), "result", "gives one hash to media that stock tells apart")


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The norm of the difference, relative to the norm of `b`."""
    return float((a.double() - b.double()).norm() / b.double().norm())


def assert_within_rounding(ours: torch.Tensor, stock: torch.Tensor, in_float32: torch.Tensor) -> None:
    """`in_float32` is stock's result for the same values in float32."""
    _require((ours.dtype, ours.shape) == (stock.dtype, stock.shape), "result", "has another type or shape")
    if stock.dtype == torch.float32:
        found, bound = distance(ours, stock), FLOAT32_BOUND
    else:
        found, bound = distance(ours, in_float32), HALF_PRECISION_BOUND * distance(stock, in_float32)
    _require(found <= bound, "result", f"is {found:.3g} from float32, past the bound of {bound:.3g}")


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _require(holds: bool, where: str, problem: str) -> None:
    if not holds:
        raise AssertionError(f"{where} {problem}")
