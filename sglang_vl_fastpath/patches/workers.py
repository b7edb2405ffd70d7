"""The threads that prepare media for one SGLang processor, and one request's claim on them."""

import asyncio
import copy
import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any

import torch

MIN_VIDEO_SLOTS = 2


class Workers:
    """Stands in for SGLang's `mm_processor_executor`, and exists with one worker too."""

    def __init__(self, owner: Any) -> None:
        count = owner.mm_processor_worker_num
        self.pool = _thread_pool(owner, count)
        # Cloned now, while nothing else can be using the tokenizer.
        self._processors: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(count):
            self._processors.put(copy.deepcopy(owner._processor))
        self._owner = weakref.proxy(owner)
        # On a GPU a second clip would only wait for the worker, in the scheduler's memory.
        clips_on_gpu = device_of(owner) == "cuda" and owner.video_preprocessing_device is None
        self._slot_count = count if clips_on_gpu else max(count, MIN_VIDEO_SLOTS)
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    async def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            processor = self._processors.get()
            try:
                return function(*args, processor=processor, **kwargs)
            finally:
                self._processors.put(processor)

        return await run_in(self.pool, call, self.discard)

    def discard(self, result: Any) -> None:
        """Give back the room in the CUDA IPC pool that a result holds, since it will never be sent."""
        pool = getattr(self._owner, "cudaipc_mmfeature_pool", None)
        if pool is None:
            return
        items = result[0] if isinstance(result, tuple) else getattr(result, "mm_items", ())
        for item in items:
            for value in (item.feature, item.precomputed_embeddings):
                if type(value).__name__ == "CudaIpcTensorTransportProxy":
                    pool.cancel_proxy(value)

    def shutdown(self) -> None:
        self.pool.shutdown()

    def video_slots(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if self._slots is None or self._slots[0] is not loop:  # a semaphore serves one loop
            self._slots = (loop, asyncio.Semaphore(self._slot_count))
        return self._slots[1]


class Job:
    """The media of one request, from loading until the processor returns."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._closed = False
        self._slots: asyncio.Semaphore | None = None

    async def take_video_slot(self) -> None:
        """Held until the job closes, so that decoded clips cannot pile up in front of the workers."""
        if self._slots is None:
            slots = self.workers.video_slots()
            await slots.acquire()
            self._slots = slots

    def close(self) -> None:
        self._closed = True
        if self._slots is not None:
            self._slots.release()

    def raise_if_closed(self) -> None:
        """Threads call this between chunks: nobody waits for the result of a closed job."""
        if self._closed:
            raise ValueError("The request was cancelled while its media was being prepared.")


current_job: ContextVar[Job | None] = ContextVar("fastpath_job", default=None)


async def run_in(
    pool: Executor, function: Callable[[], Any], discard: Callable[[Any], None] | None = None
) -> Any:
    """`discard` gets the result if the caller was cancelled and `function` finished all the same."""

    def guarded() -> Any:
        try:
            return function()
        except StopIteration as error:  # asyncio cannot put this into a future, and the request would hang
            raise ValueError(
                "The prompt has more image or video placeholders than the request has media."
            ) from error

    future = pool.submit(copy_context().run, guarded)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if discard is not None:
            abandon(future, discard)
        raise


def abandon(future: Any, discard: Callable[[Any], None]) -> None:
    def finished(done: Any) -> None:
        if not done.cancelled() and done.exception() is None:
            discard(done.result())

    future.cancel()
    future.add_done_callback(finished)


def device_of(owner: Any) -> str:
    """The kind of device on which an SGLang processor prepares images."""
    return str(owner._fast_image_processor_device(owner._processor) or "cpu").partition(":")[0]


def _thread_pool(owner: Any, count: int) -> Executor:
    """Threads that select the GPU which stock preprocesses on."""
    name = "fastpath-media"
    if hasattr(owner, "_worker_task_setup"):  # from 1.0 on
        from sglang.srt.multimodal.media_budget import MediaThreadPool

        setup = {
            "initializer": owner._worker_thread_initializer(),
            "prepare_task": owner._worker_task_setup(),
        }
        return MediaThreadPool(count, name, **setup)
    if device_of(owner) == "cuda" and torch.cuda.is_available():
        return ThreadPoolExecutor(count, name, torch.cuda.set_device, (owner.server_args.base_gpu_id,))
    return ThreadPoolExecutor(count, name)
