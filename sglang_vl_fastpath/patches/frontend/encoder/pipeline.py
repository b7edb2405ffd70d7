"""A request's path through an encoder server, from top to bottom.

    correct, read, look up, decode, resize, check, keep

The loader and Qwen's decoder are those of the HTTP process, and so are our wrappers around them.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.families import QWEN, family_of
from sglang_vl_fastpath.patches.fixes import (
    frame_lists,
    image_limits,
    qwen3_video_size,
    request_options,
    video_time,
)
from sglang_vl_fastpath.patches.fixes.call import CALL, Call
from sglang_vl_fastpath.patches.frontend.cache.lifetime import cache_of
from sglang_vl_fastpath.patches.frontend.checks import around
from sglang_vl_fastpath.patches.frontend.checks.items import grid_fault
from sglang_vl_fastpath.patches.frontend.encoder import cache
from sglang_vl_fastpath.patches.frontend.encoder.setup import owner_of
from sglang_vl_fastpath.patches.reporting import figures


async def _prepare(
    kind: str, site: Site, self: upstream.Preprocessor, mm_items: object, *args: object
) -> Any:
    """Around all of the steps below, for one kind of media."""
    owner = owner_of(self)
    if owner is None or family_of(owner._processor) is None or not isinstance(mm_items, list):
        return await site.original(self, mm_items, *args)
    call = None
    if patch := site.patch.sibling("qwen_corrections"):
        if checks := patch.sibling("qwen_checks"):
            checks.ran()
        call = Call(patch, owner, "", {"image": [], "video": [], kind: list(mm_items)}, checks is not None)
        frame_lists.split_sequences(call)  # correct
        request_options.gather(call, None)
        mm_items = list(map(_as_sent, call.media[kind]))

    async def make(chosen: dict[int, object]) -> Any:
        """The items at these places, each as it is given here."""
        part = call and _narrowed(call, kind, list(chosen))
        with CALL.holding(part), around.naming_the_cause(part), tally.timing({kind: 1}):
            result = await site.original(self, list(chosen.values()), *args)  # decode, resize
        if part:
            _check(part, result[f"{kind}_grid_thw"])  # check
            video_time.on_an_encoder(part, result)
        return result

    caching = site.patch.sibling("media_cache")
    with figures.counted() as tally:
        if caching and cache_of(owner):  # read, look up, keep
            return await cache.serve(caching, owner, self.io_executor, kind, mm_items, make, tally)
        return await make(dict(enumerate(mm_items)))


images, videos = partial(_prepare, "image"), partial(_prepare, "video")


async def load_images(site: Site, self: upstream.Preprocessor, mm_items: object) -> object:
    loaded = SimpleNamespace(images=await site.original(self, mm_items))
    if call := CALL.get():
        image_limits.follow(call, loaded)
    return loaded.images


async def load_videos(site: Site, self: upstream.Preprocessor, mm_items: object) -> object:
    """The frames, and the arguments for transformers' processor."""
    frames, arguments = await site.original(self, mm_items)
    return frames, arguments | (qwen3_video_size.final_size(call) if (call := CALL.get()) else {})


def _as_sent(item: Any) -> object:
    """A language server sends an item's options beside its URL."""
    return {**item.preprocess_kwargs, "url": item.url} if hasattr(item, "preprocess_kwargs") else item


def _narrowed(call: Call, kind: str, places: list[int]) -> Call:
    """With a sound prompt, since the real one stays on the language server."""
    sent = [_as_sent(call.media[kind][place]) for place in places]
    urls = [one.get("url", one) if isinstance(one, dict) else one for one in sent]
    return replace(
        call,
        video_metadata=[],
        prompt=call.pad(kind).join(QWEN.marks[kind]) * len(places),
        media=call.media | {kind: urls},
        options=call.options | {kind: [call.options[kind][place] for place in places]},
    )


def _check(call: Call, grid: Any) -> None:
    if call.is_checked and (fault := grid_fault(grid, call.processor.image_processor.merge_size)):
        raise ValueError(fault)
