"""Wraps the step in which SGLang turns a prefill batch's media into embedding rows.

Stock's code still encodes, batches and caches all that `frame_slices` does not take.
"""

from functools import partial
from typing import Any

import torch

from sglang_vl_fastpath.common.families import is_our_model
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.embedding import (
    byte_input,
    cache,
    carry_over,
    encode_once,
    frame_slices,
    known_rows,
    ranks,
)
from sglang_vl_fastpath.scheduler.embedding.frame_slices import TokenRange
from sglang_vl_fastpath.scheduler.embedding.known_rows import RunTower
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
    """Returns the rows for the batch's media tokens and its ids, as `_get_chunked_prefill_embedding` does."""
    once_patch = site.patch.sibling("encode_once")
    bytes_patch = site.patch.sibling("byte_pixels")
    device = input_ids.device
    model = _model_of(data_embedding_func)

    # 1. Put the steps that spare the tower in front of it.
    plain_tower = partial(_run_tower, bytes_patch, data_embedding_func, device)
    run_tower: RunTower = plain_tower
    if model is not None:
        run_tower = _with_known_rows(site.patch, plain_tower, model, embedding_items, device)

    def run_stock(starts: list[int], lengths: list[int]) -> tuple[torch.Tensor | None, torch.Tensor]:
        if run_tower is plain_tower:
            items, encode = byte_input.hide_bytes(bytes_patch, embedding_items, data_embedding_func, device)
        else:
            items, encode = known_rows.hide_features(embedding_items, run_tower)
        return site.original(encode, items, items_size, starts, lengths, items_offset_list, input_ids)

    if once_patch is None or model is None:
        return run_stock(prefix_length, extend_length)

    # 2. Choose the requests whose videos are encoded in slices, and move the others' ranges of tokens.
    ranges = [
        TokenRange(embedding_items[first:last], start, start + length)
        for first, last, start, length in zip(items_size, items_size[1:], prefix_length, extend_length)
    ]
    slices_patch = once_patch.sibling("frame_slices")
    sliced = frame_slices.choose_requests(slices_patch, data_embedding_func, ranges)
    chunks = []
    for index, tokens in enumerate(ranges):
        stop = tokens.start if index in sliced else tokens.stop  # stock gets no token of a sliced request
        chunks.append(encode_once.Chunk(model, tokens.items, tokens.start, stop))
    if not sliced and not any(chunk.is_moved for chunk in chunks):
        return run_stock(prefix_length, extend_length)
    if not ranks.may_engage(once_patch, fatal=True):
        once_patch.count_fallback()
        return run_stock(prefix_length, extend_length)

    # 3. Encode, and carry over the rows that later chunks need.
    encode_once.begin(once_patch, model, chunks, embedding_items)
    try:
        starts = [chunk.made_from for chunk in chunks]
        lengths = [chunk.made_until - chunk.made_from for chunk in chunks]
        made, ids = run_stock(starts, lengths)
        rows_by_request = dict(enumerate(encode_once.finish(chunks, made)))
        if slices_patch and sliced:
            slices_patch.count_fast()
            frame_slices.drop_strays(model, embedding_items)
            rows_by_request |= frame_slices.encode_slices(model, sliced, run_tower, device)
    except BaseException:
        carry_over.drop_items(embedding_items)
        raise
    pieces = [piece for rows in rows_by_request.values() for piece in rows]
    if not pieces:
        return None, ids
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)), ids


def release(site: Site, req: upstream.ScheduledRequest, *args: object, **kwargs: object) -> object:
    """Drops a request's carried rows when it ends, is retracted or is aborted."""
    if req.multimodal_inputs is not None:
        carry_over.drop_items(req.multimodal_inputs.mm_items)
    return site.original(req, *args, **kwargs)


def pause(site: Site, self: object, *args: object, **kwargs: object) -> object:
    """Drops all carried rows, since a pause is the only time at which weights change during a prefill."""
    carry_over.drop_all()
    return site.original(self, *args, **kwargs)


def _with_known_rows(
    patch: AppliedPatch, run_tower: RunTower, model: object, items: list[Item], device: torch.device
) -> RunTower:
    """Returns `run_tower` behind the embedding cache and behind clients' own embeddings, where
    those apply.
    """
    cache_patch = patch.sibling("embedding_cache")
    if cache_patch and cache.is_wanted(cache_patch, model, items):
        run_tower = partial(cache.look_up_or_encode, run_tower, cache_patch, model, device)
    mixed_patch = patch.sibling("mixed_batches")
    if mixed_patch and known_rows.is_mixed(items, model):
        mixed_patch.count_fast()
        run_tower = partial(known_rows.encode_beside_precomputed, run_tower, model, device)
    return run_tower


def _run_tower(
    bytes_patch: AppliedPatch | None, encode: Encode, device: torch.device, items: list[Item]
) -> Any:
    """Returns the tower's output for the items, in the two steps that stock takes."""
    items, encode = byte_input.hide_bytes(bytes_patch, items, encode, device)
    load(upstream.Schedule)._move_items_to_device(items, device, encode)
    return encode(items)


def _model_of(encode: Encode) -> object:
    """Returns None for another model, a prefetcher's wrapper, or EVS, which changes the number of tokens."""
    model = getattr(encode, "__self__", None)
    is_plain = getattr(encode, "__name__", "") in ("get_image_feature", "get_video_feature")
    is_ours = is_our_model(base.__name__ for base in type(model).__mro__)
    if is_plain and is_ours and not isinstance(model, load(upstream.Pruning).EVS):
        return model
    return None


def stock_slices_by_range() -> bool:
    """The patch's probe. Returns whether stock's code gives just the rows of the ranges that it
    is asked for.
    """
    schedule = load(upstream.Schedule)
    make_item = load(upstream.Items).MultimodalDataItem
    video = load(upstream.Kinds).Modality.VIDEO
    spans = [[(1, 3), (6, 8)], [(2, 4)], [(6, 9)]]  # a video in one request, and two items in the next
    items = [make_item(modality=video, offsets=own, hash=index + 1) for index, own in enumerate(spans)]
    for item in items:
        item.set_pad_value()

    def encode(chosen: list[Item]) -> torch.Tensor:
        tokens = [
            token for item in chosen for first, last in item.offsets for token in range(first, last + 1)
        ]
        return torch.tensor(tokens, device="cpu")[:, None]

    def is_right() -> bool:
        offsets = [spans[0], spans[1] + spans[2]]
        ids = torch.zeros(1, device="cpu")
        rows, returned_ids = schedule._get_chunked_prefill_embedding(
            encode, items, [0, 1, 3], [3, 4], [5, 4], offsets, ids
        )
        return returned_ids is ids and rows.flatten().tolist() == [3, 6, 7, 4, 6, 7]

    stocks_cache = schedule.embedding_cache
    results = []
    try:
        for room in (0, 1 << 20):  # with room, the second call is served from the cache
            schedule.embedding_cache = schedule.MultiModalStaticCache(room)
            results += [is_right(), is_right()]
    finally:
        schedule.embedding_cache = stocks_cache
    return all(results)
