"""Rows that need no tower, such as a client's own. Stock's code still batches, caches and cuts."""

import copy
from collections.abc import Callable
from itertools import count, groupby
from typing import Any

import torch

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import features, held
from sglang_vl_fastpath.scheduler.upstream import Encode, Item

Tower = Callable[[list[Item]], torch.Tensor]

_unused_hashes = count(1)


def is_mixed(items: list[Item], model: Any = None) -> bool:
    return len({(item.precomputed_embeddings is None, _has_pixels(item, model)) for item in items}) > 1


def _has_pixels(item: Item, model: Any) -> bool:
    """Qwen2.5-VL also takes an embedding in the place of the pixels, and tells it by its width."""
    if item.precomputed_embeddings is not None or model is None or item.format.name == "NORMAL":
        return item.precomputed_embeddings is None
    lent = getattr(item.feature, "proxy_state", None)
    shape = lent["ipc_extra"]["recons_shape"] if lent else item.feature.shape
    return shape[-1] == model.visual.patch_embed.proj.weight[0].numel()


def if_all_are_precomputed(site: Site, items: list[Item], *args: object, **kwargs: object) -> object:
    """None sends a mixed batch on to `embedding.chunk_rows`."""
    return None if is_mixed(items) else site.original(items, *args, **kwargs)


def hidden(items: list[Item], tower: Tower) -> tuple[list[Item], Encode]:
    """What stock's code gets in place of the items and the tower, so that it moves and counts nothing."""
    blanks = list(map(_blank, items))
    whole = dict(zip(map(id, blanks), items))
    return blanks, lambda chosen: tower([whole[id(blank)] for blank in chosen])


def beside_precomputed(tower: Tower, model: Any, device: torch.device) -> Tower:
    def rows(items: list[Item]) -> torch.Tensor:
        pieces = []
        for are_pixels, group in groupby(items, lambda item: _has_pixels(item, model)):
            some = list(group)
            pieces += (
                [tower(some)] if are_pixels else [_given(item, model.visual.dtype, device) for item in some]
            )
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return rows


def _given(item: Item, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    feature = features.own(item, device)
    given: Any = feature if item.precomputed_embeddings is None else item.precomputed_embeddings
    rows = given.flatten(0, -2)[: held.rows_between(item, 0, held.end_of(item))]
    return features.uploaded([rows], device)[0].to(dtype)


def _blank(item: Item) -> Item:
    twin = copy.copy(item)
    twin.feature, twin.precomputed_embeddings, twin.model_specific_data = None, None, {}
    if item.precomputed_embeddings is not None:
        # Stock will cache these rows, and SGLang 0.5 may have hashed the pixels that came beside them.
        twin.set_hash(next(_unused_hashes))
    return twin
