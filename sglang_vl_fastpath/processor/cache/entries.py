"""Prepared media, as it is kept and as it is put together again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch

from sglang_vl_fastpath.ops import byte_tables
from sglang_vl_fastpath.ops.expand import expand_bytes

Identity = Mapping[str, object]  # the fields by which the scheduler knows an item


class Part(NamedTuple):
    """One image or video, less its features."""

    key: str
    kind: str
    grid: tuple[int, ...]
    table: bytes | None = None  # if its features are 8-bit pixels
    seconds: tuple[float, ...] = ()  # at which each frame is shown
    step_seconds: float | None = None
    fixes: frozenset[str] = frozenset()  # that acted on it
    name: str | None = None  # SGLang's own for an image's file and options, where its identity has that
    is_corrected: bool = False  # whether its pixels differ from those that stock makes under that name
    cost: float = 0  # the seconds that preparing it took

    @property
    def rows(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class Entry:
    """Features with their parts in order. SGLang makes one item of all videos for Qwen2-VL and Qwen2.5-VL."""

    feature: torch.Tensor
    parts: tuple[Part, ...]
    identity: Identity | None = None

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(part.key for part in self.parts)

    @cached_property
    def places(self) -> dict[str, tuple[int, Part]]:
        """Each part, with its first row."""
        starts = accumulate((part.rows for part in self.parts), initial=0)
        return {part.key: (start, part) for start, part in zip(starts, self.parts)}

    def part(self, key: str) -> Part:
        return self.places[key][1]

    def rows_of(self, key: str) -> torch.Tensor:
        start, part = self.places[key]
        return self.feature if len(self.parts) == 1 else self.feature[start : start + part.rows]


def joined(keys: Sequence[str], found: Mapping[str, Entry]) -> Entry:
    """These parts in a row. A single one is not copied."""
    parts, pieces = [found[key].part(key) for key in keys], [found[key].rows_of(key) for key in keys]
    if len({part.table for part in parts}) > 1:  # torch would join bytes and values in silence
        pieces = [_values(piece, part.table) for piece, part in zip(pieces, parts)]
        parts = [part._replace(table=None) for part in parts]
    device = next((piece.device for piece in pieces if not piece.is_cpu), "cpu")
    return Entry(
        pieces[0] if len(pieces) == 1 else torch.cat([one.to(device) for one in pieces]), tuple(parts)
    )


def _values(rows: torch.Tensor, table: bytes | None) -> torch.Tensor:
    return expand_bytes([rows], *byte_tables.unpack(table, rows.device)) if table else rows
