"""The threads on which one processor's steps run, and the memory that its videos may hold."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

import torch

from sglang_vl_fastpath.common.memory import memory_limit
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.admission import Admission, Lane
from sglang_vl_fastpath.processor.figures import ADMISSION_WAIT

_T = TypeVar("_T")
Run = Callable[[Callable[[], _T]], Awaitable[_T]]

_SHARE_OF_MEMORY = 4  # videos in preparation may hold a quarter
_SHORTEST_BITS, _BITS_A_LENGTH = 16, 2  # each pool's clips are four times as long as those of the one before
_UNADMITTED_CLIPS = 2  # that are decoded at once while nothing counts their memory


class Workers:
    """`stocks` runs a function in SGLang's own preprocessing workers, where it has any."""

    def __init__(
        self, loaders: Executor, loader_count: int, stocks: Run | None, worker_count: int, card: str | None
    ) -> None:
        self.loaders, self.loader_count, self._stocks, self._card = loaders, loader_count, stocks, card
        self._own = ThreadPoolExecutor(1, "fastpath-media")
        processes = load(upstream.Context).get_serving().tokenizer_worker_num
        self._host = Admission(memory_limit() // _SHARE_OF_MEMORY // processes)
        # On a GPU a further clip would only wait for a worker, in the scheduler's memory.
        self._gpu = Lane(worker_count)

    async def load(self, function: Callable[..., _T], *args: object) -> _T:
        return await asyncio.wrap_future(self.loaders.submit(function, *args))

    async def as_stock(self, function: Callable[[], _T]) -> _T:
        """Where SGLang resizes: in its workers, or with only one of those on the event loop."""
        work = functools.partial(self._with_the_card, function)
        return await self._stocks(work) if self._stocks else work()

    async def off_the_loop(self, function: Callable[[], _T]) -> _T:
        """For work on the card, where a second thread would halve the throughput."""
        if self._stocks:
            return await self.as_stock(function)
        return await asyncio.wrap_future(self._own.submit(self._with_the_card, function))

    async def decode(self, function: Callable[[], _T], is_admitted: bool, pixels: int) -> _T:
        """For a video on the CPU. These threads are apart from the loaders, so no image waits behind it.

        Clips share threads only with those of about as many `pixels`, so no short one waits behind long ones.
        """
        length = max(pixels.bit_length() - _SHORTEST_BITS, 0) // _BITS_A_LENGTH
        pool = _pool(self.loader_count, length) if is_admitted else _pool(_UNADMITTED_CLIPS, 0)
        return await asyncio.wrap_future(pool.submit(function))

    @contextlib.asynccontextmanager
    async def admitted(self, host_bytes: int, needs_the_card: bool) -> AsyncIterator[None]:
        start = time.monotonic()
        try:
            release = await (self._gpu.enter(1) if needs_the_card else self._host.enter(host_bytes))
        finally:  # also for a client that gave up waiting
            ADMISSION_WAIT.observe(time.monotonic() - start)
        try:
            yield
        finally:
            release()

    def close(self) -> None:
        self._own.shutdown(wait=False, cancel_futures=True)

    def _with_the_card(self, function: Callable[[], _T]) -> _T:
        with torch.cuda.device(self._card) if self._card else contextlib.nullcontext():
            return function()


@functools.cache
def _pool(size: int, length: int) -> Executor:
    return ThreadPoolExecutor(size, thread_name_prefix="fastpath-video")
