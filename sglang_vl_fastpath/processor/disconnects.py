"""SGLang notices a disconnect only once a request has been sent on. Until then, we watch its client."""

import asyncio
import weakref
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import upstream

_T = TypeVar("_T")
_POLL_SECONDS = 0.25


class Client(Protocol):
    async def is_disconnected(self) -> bool: ...


# By a request's id, since SGLang does not tell its processor who has sent a request.
clients: weakref.WeakValueDictionary[str, Client] = weakref.WeakValueDictionary()


def note_client(
    site: Site,
    self: object,
    obj: upstream.Request,
    request: Client | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    site.patch.ran()
    result = site.original(self, obj, request, *args, **kwargs)  # which refuses an id that is in use
    for rid in obj.rid if isinstance(obj.rid, list) else [obj.rid]:
        clients.pop(rid, None)
        if request is not None and not getattr(
            obj, "background", False
        ):  # an embedding request has no such field
            clients[rid] = request
    return result


async def while_connected(request: upstream.Request, work: Awaitable[_T]) -> _T:
    client = clients.get(str(request.rid))
    if client is None:
        return await work
    task, caller = asyncio.ensure_future(work), asyncio.current_task()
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
    finally:
        task.cancel()
