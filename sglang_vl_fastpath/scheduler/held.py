"""Rows of a tower's output that an item holds from one prefill chunk to the next."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from sglang_vl_fastpath.scheduler.upstream import Item

Pieces = list[torch.Tensor]

HELD = "fastpath_held_rows"  # in an item's own __dict__, which is neither hashed, copied nor sent


class Held:
    """Consecutive rows of its embedding, from its row `first` on."""

    def __init__(self, pieces: Pieces, first: int) -> None:
        self.pieces, self.first = pieces, first

    def __len__(self) -> int:
        return sum(map(len, self.pieces))


_all: dict[tuple[Hashable, object], weakref.WeakSet[Held]] = defaultdict(weakref.WeakSet)


def get(item: Item, key: Hashable) -> Held | None:
    return vars(item).get(HELD, {}).get(key)


def put(item: Item, key: Hashable, pieces: Pieces, first: int = 0) -> None:
    vars(item).setdefault(HELD, {})[key] = rows = Held(pieces, first)
    _all[key, item.modality].add(rows)


def drop(item: Item, key: Hashable) -> None:
    vars(item).get(HELD, {}).pop(key, None)


def drop_strays(key: Hashable, items: Sequence[Item]) -> None:
    """One request is in chunks at a time. Any other that holds rows had them cut off by auto-truncation."""
    for rows in set(_all[key, items[0].modality]) - {get(item, key) for item in items}:
        rows.pieces = []


def drop_all() -> None:
    for rows in [rows for some in _all.values() for rows in some]:
        rows.pieces = []


def forget(items: Sequence[Item]) -> None:
    for item in items:
        vars(item).pop(HELD, None)


def cut(pieces: Pieces, count: int) -> tuple[Pieces, Pieces]:
    """The first `count` rows, and the rest."""
    before, after = [], []
    for piece in pieces:
        before.append(piece[:count])
        after.append(piece[count:])
        count -= len(before[-1])
    return [piece for piece in before if len(piece)], [piece for piece in after if len(piece)]


def rows_between(item: Item, start: int, stop: int) -> int:
    """How many of the item's tokens lie in this range of the prompt."""
    return sum(max(min(last + 1, stop) - max(first, start), 0) for first, last in item.offsets)


def end_of(item: Item) -> int:
    return item.offsets[-1][1] + 1


def are_plain(items: Sequence[Item]) -> bool:
    """Whether all are pixels, whose spans follow each other in the prompt."""
    bounds = [bound for item in items for first, last in item.offsets for bound in (first, last + 0.5)]
    return bounds == sorted(bounds) and all(
        item.offsets and item.precomputed_embeddings is None and item.format.name != "PRECOMPUTED_EMBEDDING"
        for item in items
    )
