"""Makes each page of a TIFF an image of its own."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.image import metadata, sizing
from sglang_vl_fastpath.processor.types import LoadedMedia, MediaRequest
from sglang_vl_fastpath.processor.validation.errors import load_error, naming_image_errors


async def split(ctx: RequestContext, loaded: Sequence[LoadedMedia]) -> list[LoadedMedia]:
    """Returns the items, with one for each page in place of a TIFF that has several."""
    items = []
    pages: list[tuple[MediaRequest, SizeHW]] = []
    for media in loaded:
        sizes = await _page_sizes(ctx, media)
        if len(sizes) < 2:
            items.append(media)
            continue
        for number, size_hw in sizes.items():
            request = replace(media.request, page=number)
            items.append(replace(media, request=request, artifact_key=None))  # that key is the first page's
            pages.append((request, size_hw))
    if pages:
        _check_limits(ctx, pages, num_images=sum(media.request.kind == "image" for media in items))
    return items


async def _page_sizes(ctx: RequestContext, media: LoadedMedia) -> dict[int, SizeHW]:
    if not (
        media.request.kind == "image" and metadata.is_tiff(media.content) and "tiff_pages" in ctx.switches
    ):
        return {}
    with naming_image_errors(media.request):
        sizes = await ctx.workers.load(metadata.page_sizes, media.content)
    if len(sizes) > metadata.MOST_PAGES:
        raise load_error(media.request, f"it is a TIFF with more than {metadata.MOST_PAGES} pages")
    return sizes


def _check_limits(ctx: RequestContext, pages: Sequence[tuple[MediaRequest, SizeHW]], num_images: int) -> None:
    """Refuses before any page is opened, since a small file may hold many large pages."""
    limits = upstream.load(upstream.Context).get_mm().limit_mm_data_per_request or {}
    if num_images > limits.get("image", math.inf):
        raise ValueError(
            f"With the pages of its TIFFs the request has {num_images} images. "
            f"The limit is {limits['image']}."
        )
    config = ctx.configs["image"].processor_config
    plans = [sizing.plan_image(config, size_hw, 1, request.options) for request, size_hw in pages]
    tokens = sum(math.prod(plan.size_hw) // config.factor**2 for plan in plans)
    if tokens > ctx.state.context_length:
        raise ValueError(
            f"The {len(pages)} pages of the request's TIFFs take {tokens} tokens, and the context holds "
            f"{ctx.state.context_length}. Send fewer pages, or set max_pixels."
        )
    upstream.check_decoded_bytes(sum(3 * math.prod(size_hw) for _, size_hw in pages))
