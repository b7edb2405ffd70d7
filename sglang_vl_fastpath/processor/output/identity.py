"""Forms SGLang's items, and gives each the identity by which its prefix cache and embedding cache know it."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from sglang_vl_fastpath.processor.context import IdentityScheme, RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.output import items
from sglang_vl_fastpath.processor.types import Identity, ItemMetadata, PreparedItem

_FIELDS = ("hash", "identity", "pad_value", "pad_values")  # SGLang 0.5.22 has only two of them


def groups(ctx: RequestContext, metadata: Sequence[ItemMetadata]) -> list[tuple[int, ...]]:
    """Returns, for each of SGLang's items, the indices of the images or videos that it holds."""
    images = [index for index, item in enumerate(metadata) if item.kind == "image"]
    videos = [index for index, item in enumerate(metadata) if item.kind == "video"]
    steps = [metadata[index].grid[0] for index in videos]
    if ctx.identity_scheme is IdentityScheme.STOCK and ctx.family.stock_joins_videos(steps):
        return [*((index,) for index in images), tuple(videos)]
    return [(index,) for index in range(len(metadata))]


def is_required(ctx: RequestContext, item: PreparedItem) -> bool:
    """Returns whether the item must get its identity here, since the scheduler would give it another."""
    if ctx.identity_scheme is IdentityScheme.NONE:
        return False
    has_artifact_key = item.contents[0].artifact_key is not None
    return _hashes_items_alone(ctx) or has_artifact_key or _has_unhashed_timing(item)


def _hashes_items_alone(ctx: RequestContext) -> bool:
    return ctx.identity_scheme is IdentityScheme.PER_ITEM or ctx.hashes_tenant


def identify(ctx: RequestContext, item: PreparedItem) -> Identity:
    """Returns the item's identity under the request's scheme.

    A corrected item never has that of stock's version.
    """
    if ctx.identity_scheme is IdentityScheme.NONE:
        return {}
    if item.contents[0].source_key:
        return of_source(ctx, item.contents[0])
    if _hashes_items_alone(ctx):
        hashed = _hash_item_alone(ctx, item)
    elif item.contents[0].artifact_key is not None:
        hashed = _hash_as_artifact(ctx, item)
    else:
        hashed = _hash_as_stock(ctx, item)
        if _has_unhashed_timing(item):
            hashed.set_hash(_mix(hashed.hash, [video.seconds_per_grid for video in item.contents]))
    return _fields_of(hashed)


def of_source(ctx: RequestContext, video: ItemMetadata) -> Identity:
    """Returns the identity of a video that has a `source_key`. It is known before any frame is decoded."""
    modality = upstream.load(upstream.Kinds).Modality.VIDEO
    sglang_item = upstream.load(upstream.Items).MultimodalDataItem(modality=modality)
    return _fields_of(_with_own_identity(ctx, sglang_item, video.source_key, [video]))


def _fields_of(hashed: upstream.Item) -> Identity:
    return {name: getattr(hashed, name) for name in _FIELDS if hasattr(hashed, name)}


def _hash_as_stock(ctx: RequestContext, item: PreparedItem) -> upstream.Item:
    """Returns SGLang's item, hashed as the scheduler would hash it."""
    sglang_item = items.build_item(ctx, item)
    if upstream.load(upstream.Context).get_mm().mm_feature_transport == "cuda_vmm":  # its mark is hashed too
        items.mark_for_deferral(ctx, [sglang_item])
    sglang_item.set_pad_value()
    return sglang_item


def _hash_item_alone(ctx: RequestContext, item: PreparedItem) -> upstream.Item:
    """Returns SGLang's item, hashed by its pixels, its grid, its timing and the request's salt."""
    sglang_item = _hash_as_stock(ctx, item)
    of_the_pixels = getattr(sglang_item, "identity", None) or sglang_item.hash
    return _with_own_identity(ctx, sglang_item, of_the_pixels, item.contents)


def _with_own_identity(
    ctx: RequestContext, sglang_item: Any, of_the_pixels: object, contents: Sequence[ItemMetadata]
) -> upstream.Item:
    shapes = [(metadata.grid, metadata.timestamps, metadata.seconds_per_grid) for metadata in contents]
    described = repr([of_the_pixels, shapes, ctx.tenant])
    digest = hashlib.sha256(described.encode()).digest()
    if upstream.hashes_all_inputs():
        sglang_item.set_identity(digest)
    else:
        sglang_item.set_hash(int.from_bytes(digest[:8]))
    return sglang_item


def _hash_as_artifact(ctx: RequestContext, item: PreparedItem) -> upstream.Item:
    """Returns an item of SGLang's that has the image's hash on the artifact path, and no feature."""
    modality = upstream.load(upstream.Kinds).Modality.IMAGE
    sglang_item = upstream.load(upstream.Items).MultimodalDataItem(modality=modality)
    if upstream.hashes_all_inputs():
        sglang_item.set_identity(artifact_hash(item).to_bytes(32))
    else:
        sglang_item.set_hash(artifact_hash(item))
    [sglang_item] = ctx.sglang_processor._postprocess_mm_items_before_transport([sglang_item], images=None)
    return sglang_item


def artifact_hash(item: PreparedItem) -> int:
    """Returns an image's hash on SGLang's artifact path."""
    [metadata] = item.contents
    resolve = upstream.load(upstream.QwenModule).resolve_multimodal_item_hash
    if upstream.hashes_all_inputs():
        grid = torch.tensor(metadata.grid, device="cpu")
        return resolve(feature=(item.feature, grid), namespace=metadata.artifact_key)
    # SGLang 0.5 hashes the file alone, so what we have changed must be mixed in.
    of_the_file = resolve(existing_hash=0, namespace=metadata.artifact_key)
    return (
        _mix(of_the_file, (sorted(metadata.fixes), metadata.grid)) if metadata.is_corrected else of_the_file
    )


def _has_unhashed_timing(item: PreparedItem) -> bool:
    return not upstream.hashes_all_inputs() and any("video_time" in video.fixes for video in item.contents)


def _mix(value: int | None, more: object) -> int:
    return (value or 0) ^ zlib.crc32(repr(more).encode())
