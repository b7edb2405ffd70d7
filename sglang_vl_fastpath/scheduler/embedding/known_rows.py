"""Passes on the rows that need no tower, such as a client's own. Stock's code still batches and caches."""

import copy
from collections.abc import Callable
from itertools import count, groupby
from typing import Any

import torch

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler.embedding import carry_over, features
from sglang_vl_fastpath.scheduler.upstream import Encode, Item

RunTower = Callable[[list[Item]], torch.Tensor]  # returns the rows of all the items

_unused_hashes = count(1)


def is_mixed(items: list[Item], model: Any = None) -> bool:
    """Returns whether the items are partly pixels and partly precomputed embeddings."""
    return len({(item.precomputed_embeddings is None, _has_pixels(item, model)) for item in items}) > 1


def _has_pixels(item: Item, model: Any) -> bool:
    """Returns whether the tower must encode the item. Qwen2.5-VL tells an embedding by its width."""
    if item.precomputed_embeddings is not None or model is None or item.format.name == "NORMAL":
        return item.precomputed_embeddings is None
    lent = getattr(item.feature, "proxy_state", None)
    shape = lent["ipc_extra"]["recons_shape"] if lent else item.feature.shape
    return shape[-1] == model.visual.patch_embed.proj.weight[0].numel()


def unless_mixed(site: Site, items: list[Item], *args: object, **kwargs: object) -> object:
    """Returns stock's precomputed rows, or None for a mixed batch, which then goes to
    `prefill.chunk_rows`.
    """
    return None if is_mixed(items) else site.original(items, *args, **kwargs)


def hide_features(items: list[Item], run_tower: RunTower) -> tuple[list[Item], Encode]:
    """Returns the items and the function that stock's code gets, so that it moves and counts nothing."""
    blanks = list(map(_blank, items))
    originals = dict(zip(map(id, blanks), items))
    return blanks, lambda chosen: run_tower([originals[id(blank)] for blank in chosen])


def encode_beside_precomputed(
    run_tower: RunTower, model: Any, device: torch.device, items: list[Item]
) -> torch.Tensor:
    """Returns the items' rows, from the tower for pixels and from the item for a client's own embedding."""
    pieces = []
    for are_pixels, group in groupby(items, lambda item: _has_pixels(item, model)):
        if are_pixels:
            pieces.append(run_tower(list(group)))
        else:
            pieces += [_precomputed_rows(item, model.visual.dtype, device) for item in group]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _precomputed_rows(item: Item, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    feature = features.materialize(item, device)
    given: Any = feature if item.precomputed_embeddings is None else item.precomputed_embeddings
    rows = given.flatten(0, -2)[: carry_over.rows_between(item, 0, carry_over.end_of(item))]
    return features.upload([rows], device)[0].to(dtype)


def _blank(item: Item) -> Item:
    """Returns a copy of the item without its tensors."""
    clone = copy.copy(item)
    clone.feature = None
    clone.precomputed_embeddings = None
    clone.model_specific_data = {}
    if item.precomputed_embeddings is not None:
        # Stock will cache these rows, and SGLang 0.5 may have hashed the pixels that came beside them.
        clone.set_hash(next(_unused_hashes))
    return clone
