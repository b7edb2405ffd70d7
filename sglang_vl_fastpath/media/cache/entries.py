"""Prepared media, as it is kept and as it is put together again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.media.placeholders import Placeholder


class Part(NamedTuple):
    """One image or video, less its features."""

    key: str
    rows: int
    data: dict[str, Any]  # its grid and its timing
    placeholder: Placeholder = Placeholder("", ())
    size: tuple[int, ...] = ()  # an image's height and width, as it was decoded
    seconds: float = 0  # that preparing it took


@dataclass(frozen=True)
class Entry:
    """Features with their parts in order. SGLang makes one item of all videos for Qwen2-VL and Qwen2.5-VL."""

    feature: torch.Tensor
    parts: tuple[Part, ...]
    identity: Any = None  # that the scheduler knows it by, if this is a whole item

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


def rows_of(keys: Sequence[str], found: Mapping[str, Entry]) -> torch.Tensor:
    """The features of these parts in a row. It copies nothing if they already lie like that."""
    spans: list[tuple[torch.Tensor, int, int]] = []
    for key in keys:
        feature, (start, part) = found[key].feature, found[key].places[key]
        stop = start + part.rows
        if spans and spans[-1][0] is feature and spans[-1][2] == start:
            start = spans.pop()[1]
        spans.append((feature, start, stop))
    pieces = [feature[start:stop] for feature, start, stop in spans]
    if len({piece.dtype for piece in pieces}) > 1:  # torch would join bytes and their values in silence
        raise RuntimeError("The videos of one item were prepared in different forms.")
    device = next((piece.device for piece in pieces if not piece.is_cpu), "cpu")
    return pieces[0] if len(pieces) == 1 else torch.cat([piece.to(device) for piece in pieces])
