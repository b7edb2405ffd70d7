"""Stops a request's preparation when its client goes.

SGLang notices that only once the request is sent on.
"""

import asyncio
import weakref
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from sglang_vl_fastpath.processor.hooks import upstream

_T = TypeVar("_T")
_POLL_SECONDS = 0.25


class Client(Protocol):
    async def is_disconnected(self) -> bool: ...


# By a request's id. SGLang does not tell its processor who has sent a request, so `hooks/manager.py` notes
# it.
clients: weakref.WeakValueDictionary[str, Client] = weakref.WeakValueDictionary()


async def while_connected(request: upstream.Request, work: Awaitable[_T]) -> _T:
    """Returns the result of `work`, or cancels it and raises a ValueError if the client disconnects."""
    client = clients.get(str(request.rid))
    if client is None:
        return await work
    task = asyncio.ensure_future(work)
    caller = asyncio.current_task()
    assert caller is not None
    try:
        while not task.done():
            cancellations = caller.cancelling()
            is_gone = await client.is_disconnected()
            if caller.cancelling() > cancellations:  # Starlette's probe can swallow a cancellation
                raise asyncio.CancelledError
            if is_gone and not task.done():
                raise ValueError("The client disconnected while its video was being prepared.")
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        return task.result()
    finally:
        task.cancel()
