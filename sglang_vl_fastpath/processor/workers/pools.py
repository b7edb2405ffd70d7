"""The threads on which one processor's steps run."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import torch

from sglang_vl_fastpath.common.memory import memory_limit
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.metrics import ADMISSION_WAIT
from sglang_vl_fastpath.processor.workers.admission import Admission, Lane

_T = TypeVar("_T")
_P = ParamSpec("_P")

_SHARE_OF_MEMORY = 1 / 4  # that the videos in preparation may hold
_UNADMITTED_CLIPS = 2  # are decoded at once while nothing counts their memory
_SHORT_TEXT = 2000  # characters, which take about as long to tokenise as a hop to a thread
# A clip's size class follows from the bits of its number of pixels, and grows with each factor of four.
_BITS_OF_THE_SMALLEST = 16
_BITS_A_CLASS = 2


class Workers:
    """SGLang's loader threads and preprocessing workers, and our own threads for videos."""

    def __init__(
        self,
        loaders: Executor,
        num_loaders: int,
        run_in_sglangs_workers: Callable[[Callable[[], _T]], Awaitable[_T]] | None = None,
        num_sglangs_workers: int = 1,
        gpu: str | None = None,
    ) -> None:
        self._loaders = loaders
        self.num_loaders = num_loaders
        self._run_in_sglangs_workers: Callable[..., Awaitable] | None = run_in_sglangs_workers
        self._gpu = gpu
        self._gpu_thread = ThreadPoolExecutor(1, "fastpath-media")
        processes = upstream.load(upstream.Context).get_serving().tokenizer_worker_num
        self._host_admission = Admission(int(memory_limit() * _SHARE_OF_MEMORY) // processes)
        # On a GPU a further clip would only wait for a worker, and hold the scheduler's memory meanwhile.
        self._gpu_admission = Lane(num_sglangs_workers)

    async def load(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Returns the function's result, from one of SGLang's loader threads."""
        return await asyncio.wrap_future(self._loaders.submit(function, *args, **kwargs))

    def start_text_work(
        self, length: int, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> asyncio.Future[_T]:
        """Returns a future for work on a text of this length.

        A short one is done at once, behind nobody's media.
        """
        if length > _SHORT_TEXT:
            return asyncio.wrap_future(self._loaders.submit(function, *args, **kwargs))
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        future.set_result(function(*args, **kwargs))
        return future

    async def run_as_stock(self, function: Callable[[], _T]) -> _T:
        """Runs the function where SGLang resizes: in its workers or, if it has none, on the event loop."""
        work = functools.partial(self._on_own_gpu, function)
        if self._run_in_sglangs_workers:
            return await self._run_in_sglangs_workers(work)
        return work()

    async def run_off_the_loop(self, function: Callable[[], _T]) -> _T:
        """Runs work for the GPU in SGLang's workers or in our one thread.

        Two threads on the GPU would halve the throughput.
        """
        if self._run_in_sglangs_workers:
            return await self.run_as_stock(function)
        return await asyncio.wrap_future(self._gpu_thread.submit(self._on_own_gpu, function))

    async def run_video(self, function: Callable[[], _T], *, is_admitted: bool, pixels: int) -> _T:
        """Runs a video's work on the CPU, apart from the loaders, so that no image waits behind it.

        A clip shares threads only with clips of about as many `pixels`, so no short one waits behind long
        ones.
        """
        if is_admitted:
            size_class = max(pixels.bit_length() - _BITS_OF_THE_SMALLEST, 0) // _BITS_A_CLASS
            pool = _video_pool(self.num_loaders, size_class)
        else:
            pool = _video_pool(_UNADMITTED_CLIPS, 0)
        return await asyncio.wrap_future(pool.submit(function))

    @contextlib.asynccontextmanager
    async def admitted(self, host_bytes: int, *, needs_gpu: bool) -> AsyncIterator[None]:
        """Waits until there is room for a request's videos, and holds that room while the block runs."""
        start = time.monotonic()
        try:
            if needs_gpu:
                release = await self._gpu_admission.enter(1)
            else:
                release = await self._host_admission.enter(host_bytes)
        finally:  # a client that gives up has waited too
            ADMISSION_WAIT.observe(time.monotonic() - start)
        try:
            yield
        finally:
            release()

    def close(self) -> None:
        self._gpu_thread.shutdown(wait=False, cancel_futures=True)

    def _on_own_gpu(self, function: Callable[[], _T]) -> _T:
        with torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext():
            return function()


def usable_cores() -> int:
    """Returns the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0))


@functools.cache
def _video_pool(num_threads: int, size_class: int) -> Executor:
    return ThreadPoolExecutor(num_threads, thread_name_prefix="fastpath-video")
