"""A prefill batch's way from its media to their rows: our one wrapper around that step of SGLang's.

    slice videos, move the other requests' ranges, look for kept rows, expand bytes, encode

Stock's code still encodes, batches and caches all that `frame_slices` does not take.
"""

from functools import partial
from typing import Any

import torch

from sglang_vl_fastpath.common.families import is_our_model
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import (
    byte_input,
    embedding_cache,
    encode_once,
    frame_slices,
    held,
    known_rows,
    ranks,
    upstream,
)
from sglang_vl_fastpath.scheduler.frame_slices import Request
from sglang_vl_fastpath.scheduler.known_rows import Tower
from sglang_vl_fastpath.scheduler.upstream import Encode, Item


def chunk_rows(
    site: Site,
    data_embedding_func: Encode,
    embedding_items: list[Item],
    items_size: list[int],
    prefix_length: list[int],
    extend_length: list[int],
    items_offset_list: object,
    input_ids: torch.Tensor,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    once, expanding = site.patch.sibling("encode_once"), site.patch.sibling("byte_pixels")
    device = input_ids.device

    model, plain = _model_of(data_embedding_func), partial(_encode, expanding, data_embedding_func, device)
    tower = plain if model is None else _sparing(site.patch, plain, model, embedding_items, device)

    def stock(starts: list[int], lengths: list[int]) -> tuple[torch.Tensor | None, torch.Tensor]:
        if tower is plain:
            items, encode = byte_input.hidden(expanding, embedding_items, data_embedding_func, device)
        else:
            items, encode = known_rows.hidden(embedding_items, tower)
        return site.original(encode, items, items_size, starts, lengths, items_offset_list, input_ids)

    if once is None or model is None:
        return stock(prefix_length, extend_length)
    requests = [
        Request(embedding_items[first:last], start, start + length)
        for first, last, start, length in zip(items_size, items_size[1:], prefix_length, extend_length)
    ]
    slicing = once.sibling("frame_slices")
    sliced = frame_slices.chosen(slicing, data_embedding_func, requests)
    chunks = [
        encode_once.Chunk(model, one.items, one.start, one.start if place in sliced else one.stop)
        for place, one in enumerate(requests)
    ]
    if not sliced and not any(chunk.is_moved for chunk in chunks):
        return stock(prefix_length, extend_length)
    if not ranks.may_engage(once):
        once.left()
        return stock(prefix_length, extend_length)
    encode_once.begin(once, model, chunks, embedding_items)
    try:
        made, ids = stock([c.made_from for c in chunks], [c.made_until - c.made_from for c in chunks])
        rows = dict(enumerate(encode_once.finish(chunks, made)))
        if slicing and sliced:
            slicing.ran()
            frame_slices.drop_strays(model, embedding_items)
            rows |= frame_slices.rows(model, sliced, tower, device)
    except BaseException:
        held.forget(embedding_items)
        raise
    pieces = [piece for some in rows.values() for piece in some]
    return (None if not pieces else pieces[0] if len(pieces) == 1 else torch.cat(pieces)), ids


def release(site: Site, req: upstream.ScheduledRequest, *args: object, **kwargs: object) -> object:
    """A request gives its KV cache back when it ends or is retracted. An abort drops its media first."""
    if req.multimodal_inputs is not None:
        held.forget(req.multimodal_inputs.mm_items)
    return site.original(req, *args, **kwargs)


def pause(site: Site, self: object, *args: object, **kwargs: object) -> object:
    """Weights can change in the middle of a prefill only during a pause, which all ranks take together."""
    held.drop_all()
    return site.original(self, *args, **kwargs)


def _sparing(
    patch: AppliedPatch, tower: Tower, model: object, items: list[Item], device: torch.device
) -> Tower:
    """With the steps before it that know some rows already."""
    keeping, mixing = patch.sibling("embedding_cache"), patch.sibling("mixed_batches")
    if keeping and embedding_cache.is_wanted(keeping, model, items):
        tower = embedding_cache.before(tower, keeping, model, device)
    if mixing and known_rows.is_mixed(items, model):
        mixing.ran()
        tower = known_rows.beside_precomputed(tower, model, device)
    return tower


def _encode(expanding: AppliedPatch | None, encode: Encode, device: torch.device, items: list[Item]) -> Any:
    """One call of the tower, in the two steps that stock takes."""
    items, encode = byte_input.hidden(expanding, items, encode, device)
    load(upstream.Schedule)._move_items_to_device(items, device, encode)
    return encode(items)


def _model_of(encode: Encode) -> object:
    """None for another model, a prefetcher's wrapper, or EVS, which changes the number of tokens."""
    model = getattr(encode, "__self__", None)
    is_plain = getattr(encode, "__name__", "") in ("get_image_feature", "get_video_feature")
    is_ours = is_our_model(base.__name__ for base in type(model).__mro__)
    return model if is_plain and is_ours and not isinstance(model, load(upstream.Pruning).EVS) else None


def stock_slices_by_range() -> bool:
    """The probe: whatever range it is asked for, stock's code gives those rows, request after request."""
    schedule, make = load(upstream.Schedule), load(upstream.Items).MultimodalDataItem
    spans = [[(1, 3), (6, 8)], [(2, 4)], [(6, 9)]]  # a video in one request, and two items in the next
    items = [
        make(modality=load(upstream.Kinds).Modality.VIDEO, offsets=s, hash=i + 1) for i, s in enumerate(spans)
    ]
    for item in items:
        item.set_pad_value()

    def encode(some: list[Item]) -> torch.Tensor:
        tokens = [token for item in some for first, last in item.offsets for token in range(first, last + 1)]
        return torch.tensor(tokens, device="cpu")[:, None]

    def is_right() -> bool:
        offsets, ids = [spans[0], spans[1] + spans[2]], torch.zeros(1, device="cpu")
        rows, same = schedule._get_chunked_prefill_embedding(
            encode, items, [0, 1, 3], [3, 4], [5, 4], offsets, ids
        )
        return same is ids and rows.flatten().tolist() == [3, 6, 7, 4, 6, 7]

    cache, results = schedule.embedding_cache, []
    try:
        for room in (0, 1 << 20):  # with room, the second call is served from the cache
            schedule.embedding_cache = schedule.MultiModalStaticCache(room)
            results += [is_right(), is_right()]
    finally:
        schedule.embedding_cache = cache
    return all(results)
