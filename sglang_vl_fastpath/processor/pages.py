"""Makes each page of a TIFF an image of its own."""

import math
from collections.abc import Sequence

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import image_files, images, reading, upstream
from sglang_vl_fastpath.processor.cache.sources import Source
from sglang_vl_fastpath.processor.form import Sides
from sglang_vl_fastpath.processor.job import Job, Wanted


async def split(
    job: Job, wanted: Sequence[Wanted], sources: Sequence[Source]
) -> tuple[list[Wanted], list[Source], list[int]]:
    """The items with their sources, and the number of pages of each image that was sent."""
    items, contents, counts, scans = [], [], [], []
    for one, source in zip(wanted, sources):
        pages = await _pages_of(job, one, source)
        if len(pages) > 1:
            items += [one._replace(page=number) for number in pages]
            contents += [source._replace(name=None)] * len(pages)  # SGLang's name is for the first page
            scans += [(one, sides) for sides in pages.values()]
        else:
            items.append(one)
            contents.append(source)
        if one.kind == "image":
            counts.append(max(len(pages), 1))
    if scans:
        _check_the_limits(job, scans, sum(counts))
    return items, contents, counts


async def _pages_of(job: Job, one: Wanted, source: Source) -> dict[int, Sides]:
    is_a_tiff = isinstance(source.content, bytes) and source.content.startswith(image_files.TIFF)
    if not (one.kind == "image" and is_a_tiff and "tiff_pages" in job.switches):
        return {}
    pages = await job.workers.load(image_files.pages_of, source.content)
    if len(pages) > image_files.MOST_PAGES:
        raise reading.failure(one, f"it is a TIFF with more than {image_files.MOST_PAGES} pages")
    return pages


def _check_the_limits(job: Job, pages: Sequence[tuple[Wanted, Sides]], count: int) -> None:
    """From the headers, since a small file may hold many large pages."""
    most = (load(upstream.Context).get_mm().limit_mm_data_per_request or {}).get("image", math.inf)
    if count > most:
        raise ValueError(f"With the pages of its TIFFs the request has {count} images. The limit is {most}.")
    form = job.rules["image"].form
    sizes = (images.size_for(form, sides, one.limits) for one, sides in pages)
    tokens = sum(math.prod(size) // form.factor**2 for size in sizes)
    if tokens > job.context_length:
        raise ValueError(
            f"The {len(pages)} pages of the request's TIFFs take {tokens} tokens, and the context holds "
            f"{job.context_length}. Send fewer pages, or set max_pixels."
        )
    upstream.check_decoded_bytes(sum(3 * math.prod(sides) for _, sides in pages))
