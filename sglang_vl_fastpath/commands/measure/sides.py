"""What is compared: each level of the package's patches, with each attention back end that may run here."""

import importlib.util
from typing import NamedTuple

import torch

from sglang_vl_fastpath.testing.environment import has_gpu


class Subject(NamedTuple):
    """What the user's flags make of the tower."""

    tower: str  # the name of its family
    attention: str | None  # its back end, if they chose one
    is_sharded: bool


class Level(NamedTuple):
    label: str
    setting: str
    patch: str | None  # which must run, or the level is no different from the one before


class Side(NamedTuple):
    backend: str
    level: Level


STOCK = Level("stock", "off", None)


def levels(server: Subject, must_be_exact: bool) -> list[Level]:
    """From the plainest on. Each includes the one before."""
    layout = f"{server.tower}_layout"
    if must_be_exact:
        return [STOCK, Level("exact", "exact", layout)]
    found = [STOCK, Level("on", "on", layout)]
    if has_gpu():
        found.append(Level("+triton", "on,+triton", "triton"))
    if has_gpu() and not server.is_sharded:
        found.append(Level("+tower_graph", "on,+triton,+tower_graph", "tower_graph"))
    return found


def other_backends(current: str) -> list[str]:
    """Those that are built for this card. One that is not installed after all fails in its first call."""
    if not has_gpu():
        return []
    if torch.version.hip:
        fitting = {"aiter_attn": _has("aiter")}
    else:
        major = torch.cuda.get_device_capability()[0]
        fitting = {"fa3": major in (8, 9), "fa4": major >= 9, "flashinfer_cudnn": _has("flashinfer")}
    return [
        name
        for name, fits in ({"triton_attn": True, "sdpa": True} | fitting).items()
        if fits and name != current
    ]


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
