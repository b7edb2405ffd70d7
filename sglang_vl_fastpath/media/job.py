"""A request's state while its media is prepared. It travels with the context, into threads too."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from sglang_vl_fastpath.media.admission import Release
from sglang_vl_fastpath.media.byte_tables import Tables
from sglang_vl_fastpath.media.tally import Tally

_T = TypeVar("_T")


class Scoped(Generic[_T]):
    """A value for each request."""

    def __init__(self, name: str, default: _T) -> None:
        self._variable = ContextVar(name, default=default)
        self.get, self.set = self._variable.get, self._variable.set

    @contextlib.contextmanager
    def holding(self, value: _T) -> Iterator[None]:
        token = self.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)


class Client(Protocol):
    async def is_disconnected(self) -> bool: ...


class Workers(Protocol):
    """The threads that prepare videos for one processor."""

    decodes_at_once: int
    combines_on_the_loop: bool

    async def admit(self, videos: list[object]) -> Release: ...
    async def run(self, function: Callable[..., _T]) -> _T: ...
    def discard(self, result: object) -> None: ...


class Claim:
    """A request's hold on the workers and their memory, from loading its videos until they are prepared."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.is_closed = False
        self._release: Release | None = None

    @property
    def is_admitted(self) -> bool:
        return self._release is not None

    async def admit(self, videos: list[object]) -> None:
        """Held until the claim closes, so that decoded clips cannot pile up in front of the workers."""
        if not self.is_admitted:
            self._release = await self.workers.admit(videos)

    async def run(self, function: Callable[..., _T], *args: object, **kwargs: object) -> _T:
        """Call `function` in a worker, with that worker's `processor`."""
        context = copy_context()

        def call(processor: object) -> _T:
            context.run(raise_if_cancelled)
            return context.run(function, *args, processor=processor, **kwargs)

        task = asyncio.ensure_future(self.workers.run(call))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.abandon(task)
            raise

    def abandon(self, task: asyncio.Future[_T]) -> None:
        """Nobody waits for `task`, and it may finish all the same."""

        def finished(done: asyncio.Future[_T]) -> None:
            if not done.cancelled() and done.exception() is None:
                self.workers.discard(done.result())

        task.add_done_callback(finished)

    def close(self) -> None:
        self.is_closed = True
        if self._release is not None:
            self._release()


@dataclass(frozen=True)
class Job:
    client: Client | None = None  # to watch for a disconnect
    # Only a request with a video has one. SGLang's cache shares the work on images between requests.
    claim: Claim | None = None
    pixel_dtype: torch.dtype | None = None  # that SGLang will cast to, while its processor runs
    tables: Tables | None = None  # if its media may travel as bytes
    tally: Tally | None = None

    @property
    def admitted(self) -> Claim | None:
        """The claim, once the request's videos are loaded and on their way to its processor."""
        return self.claim if self.claim and self.claim.is_admitted else None


JOB = Scoped("fastpath_job", Job())


def current() -> Job:
    return JOB.get()


def begin(client: Client | None) -> None:
    """Start a job in the calling task. The prompts of a batch each continue it on their own."""
    JOB.set(Job(client))


def timing(**shares: float) -> contextlib.AbstractContextManager[None]:
    """Around work on the current request's media, with each kind's share of it."""
    return tally.timing(shares) if (tally := current().tally) else contextlib.nullcontext()


def stand_in(*size: int) -> torch.Tensor:
    """Passes through SGLang's code in the place of an image or a video that need not be decoded."""
    return torch.empty((0, *size), device="meta")


def is_stand_in(media: object) -> bool:
    return type(media) is torch.Tensor and media.is_meta


def raise_if_cancelled() -> None:
    """Threads call this between chunks: nobody waits for the result of a closed claim."""
    if (claim := current().claim) and claim.is_closed:
        raise ValueError("The request was cancelled while its media was being prepared.")
