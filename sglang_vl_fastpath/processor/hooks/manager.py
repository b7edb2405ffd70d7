"""The wrappers around SGLang's tokenizer manager."""

import asyncio
import os
from dataclasses import replace
from typing import cast

from sglang_vl_fastpath.common.item_marks import TERMS, EarlyPrefillTerms
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.cache import folders, lifetime
from sglang_vl_fastpath.processor.early.link import SchedulerLink
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs import disconnects


def note_client(
    site: Site,
    self: object,
    obj: upstream.Request,
    request: disconnects.Client | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    """Notes who has sent a request, so that the processor can watch for a disconnect."""
    site.patch.count_fast()
    result = site.original(self, obj, request, *args, **kwargs)  # this refuses an id that is in use
    for rid in obj.rid if isinstance(obj.rid, list) else [obj.rid]:
        disconnects.clients.pop(rid, None)
        if request is not None and not getattr(obj, "background", False):
            disconnects.clients[rid] = request
    return result


def link_to_the_scheduler(site: Site, self: upstream.Sending) -> None:
    """Gives our processor the way by which it sends early requests."""
    site.original(self)
    if state := getattr(self.mm_processor, "fastpath", None):
        link = SchedulerLink(self, lambda: cast(EarlyPrefillTerms | None, children.notes().get(TERMS)))
        self.mm_processor.fastpath = replace(state, link=link)


async def flush_cache(site: Site, self: upstream.Flushing, *args: object, **kwargs: object) -> object:
    """Erases the prepared media, whatever the scheduler answers to the flush."""
    await _erase_media(self.mm_processor)
    try:
        return await site.original(self, *args, **kwargs)
    finally:
        await _erase_media(self.mm_processor)  # the scheduler may have waited for requests that brought more


def kill_process_tree(site: Site, parent_pid: int | None, *args: object, **kwargs: object) -> object:
    """Erases the prepared media before SGLang stops. Its SIGKILL leaves no process the time for that."""
    if parent_pid in (None, os.getpid()):
        folders.remove_all_of_this_server()
    return site.original(parent_pid, *args, **kwargs)


async def _erase_media(processor: object) -> None:
    sglangs_cache = getattr(processor, "mm_preprocess_cache", None)
    if sglangs_cache is not None:
        sglangs_cache.clear()
    for cache in list(lifetime.caches):
        await asyncio.to_thread(cache.clear)  # giving back 4 GiB takes most of a second
        lifetime.report(cache)
