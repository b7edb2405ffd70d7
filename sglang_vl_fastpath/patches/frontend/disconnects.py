"""SGLang notices a disconnect only once a request has been sent on. Until then, we watch its client."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream

_T = TypeVar("_T")
_POLL_SECONDS = 0.25


def note_client(
    site: Site,
    self: upstream.TokenizerManager,
    obj: upstream.Request,
    request: job.Client | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    site.patch.ran()
    job.begin(
        None if getattr(obj, "background", False) else request
    )  # an embedding request has no such field
    return site.original(self, obj, request, *args, **kwargs)


async def while_connected(client: job.Client, work: Awaitable[_T], claim: job.Claim) -> _T:
    task = asyncio.ensure_future(work)
    caller = asyncio.current_task()
    assert caller is not None
    try:
        while not task.done():
            cancellations = caller.cancelling()
            gone = await client.is_disconnected()
            if caller.cancelling() > cancellations:  # Starlette's probe can swallow a cancellation
                raise asyncio.CancelledError
            if gone and not task.done():
                raise ValueError("The client disconnected while its video was being prepared.")
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        return task.result()
    except BaseException:
        task.cancel()
        claim.abandon(task)
        raise
