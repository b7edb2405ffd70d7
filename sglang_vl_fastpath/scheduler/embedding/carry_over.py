"""The rows of a tower's output that an item carries over from one prefill chunk to the next."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from sglang_vl_fastpath.scheduler.upstream import Item

Pieces = list[torch.Tensor]  # consecutive rows, in one or more tensors

ATTRIBUTE = "fastpath_carried_rows"  # in an item's own __dict__, which is neither hashed, copied nor sent


class CarriedRows:
    """Consecutive rows of an item's embedding, from its row `first` on."""

    def __init__(self, pieces: Pieces, first: int) -> None:
        self.pieces = pieces
        self.first = first

    def __len__(self) -> int:
        return sum(map(len, self.pieces))


# All rows that items carry, by their key and their modality
_carried: dict[tuple[Hashable, object], weakref.WeakSet[CarriedRows]] = defaultdict(weakref.WeakSet)


def get(item: Item, key: Hashable) -> CarriedRows | None:
    return vars(item).get(ATTRIBUTE, {}).get(key)


def put(item: Item, key: Hashable, pieces: Pieces, first: int = 0) -> None:
    rows = CarriedRows(pieces, first)
    vars(item).setdefault(ATTRIBUTE, {})[key] = rows
    _carried[key, item.modality].add(rows)


def drop(item: Item, key: Hashable) -> None:
    vars(item).get(ATTRIBUTE, {}).pop(key, None)


def drop_strays(key: Hashable, items: Sequence[Item]) -> None:
    """Empties the rows of all items but these.

    Only one request is in chunks at a time. Any other that carries rows was cut off by auto-truncation.
    """
    for rows in set(_carried[key, items[0].modality]) - {get(item, key) for item in items}:
        rows.pieces = []


def drop_all() -> None:
    for group in _carried.values():
        for rows in list(group):
            rows.pieces = []


def drop_items(items: Sequence[Item]) -> None:
    for item in items:
        vars(item).pop(ATTRIBUTE, None)


def cut(pieces: Pieces, count: int) -> tuple[Pieces, Pieces]:
    """Returns the first `count` rows, and the rest."""
    before: Pieces = []
    after: Pieces = []
    for piece in pieces:
        before.append(piece[:count])
        after.append(piece[count:])
        count -= len(before[-1])
    return [piece for piece in before if len(piece)], [piece for piece in after if len(piece)]


def rows_between(item: Item, start: int, stop: int) -> int:
    """Returns how many of the item's tokens lie in this range of the prompt."""
    return sum(max(min(last + 1, stop) - max(first, start), 0) for first, last in item.offsets)


def end_of(item: Item) -> int:
    """Returns the position in the prompt after the item's last token."""
    return item.offsets[-1][1] + 1


def are_plain(items: Sequence[Item]) -> bool:
    """Returns whether all items are pixels, and their spans follow each other in the prompt."""
    end = 0
    for item in items:
        is_precomputed = (
            item.precomputed_embeddings is not None or item.format.name == "PRECOMPUTED_EMBEDDING"
        )
        if is_precomputed or not item.offsets:
            return False
        for first, last in item.offsets:
            if not end <= first <= last:
                return False
            end = last + 1
    return True
