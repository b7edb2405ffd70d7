"""Adapters that take the Qwen and GLM processors' work off the event loop."""

import asyncio
from contextvars import ContextVar
from typing import Any

from sglang_vl_fastpath.patches.workers import Job, Workers, abandon, current_job, device_of
from sglang_vl_fastpath.patching.log import logger
from sglang_vl_fastpath.patching.sites import Site

_POLL_SECONDS = 0.25
_client: ContextVar[Any] = ContextVar("fastpath_client", default=None)


def built(site: Site, self: Any, *args: Any, **kwargs: Any) -> None:
    site.original(self, *args, **kwargs)
    if kwargs.get("skip_mm_pool") or not site.patch.ready():  # the scheduler's copy prepares no media
        return
    if type(self) is not site.owner or not self.supports_mm_processor_concurrency:
        site.patch.step_aside(f"{type(self).__name__} is a subclass, or must run on the event loop")
        return
    if device_of(self) not in ("cpu", "cuda"):
        site.patch.step_aside("the device is not a CPU, CUDA or ROCm")
        return
    try:
        workers = Workers(self)
    except Exception as error:  # a processor from remote code need not be copyable
        logger.warning(
            "%s cannot clone the processor, so stock's code serves: %r", site.patch.record.name, error
        )
        return
    if self.mm_processor_executor is not None:
        self.mm_processor_executor.shutdown()
    self.mm_processor_executor = workers


async def process_mm_data_async(site: Site, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(self.mm_processor_executor, Workers):
        return await site.original(self, *args, **kwargs)
    site.patch.ran()
    job = Job(self.mm_processor_executor)
    token = current_job.set(job)
    try:
        work = site.original(self, *args, **kwargs)
        client = _client.get()
        has_video = getattr(kwargs.get("request_obj"), "video_data", None)
        return await (_while_connected(client, work, job) if client is not None and has_video else work)
    finally:
        job.close()
        current_job.reset(token)


async def load_mm_data(site: Site, self: Any, *args: Any, **kwargs: Any) -> Any:
    loaded = await site.original(self, *args, **kwargs)
    videos = [video for video in loaded.videos or () if not isinstance(video, dict)]
    if videos and (job := current_job.get()):
        # Only now, so that a slow download holds no slot.
        await job.take_video_slot()
        for video in videos:
            if hasattr(video, "get_frames_as_tensor"):
                video.fastpath_job = job  # a context variable would not reach every release's threads
    return loaded


def note_client(site: Site, self: Any, obj: Any, request: Any = None, *args: Any, **kwargs: Any) -> Any:
    """SGLang notices a disconnect only once a request has been sent on; remember whom to watch until then."""
    site.patch.ran()
    _client.set(None if getattr(obj, "background", False) else request)
    return site.original(self, obj, request, *args, **kwargs)


async def _while_connected(client: Any, work: Any, job: Job) -> Any:
    task = asyncio.ensure_future(work)
    caller = asyncio.current_task()
    assert caller is not None
    try:
        while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
            cancellations = caller.cancelling()
            gone = await client.is_disconnected()
            if caller.cancelling() > cancellations:  # Starlette's probe can swallow a cancellation
                raise asyncio.CancelledError
            if gone and not task.done():
                raise ValueError("The client disconnected while its video was being prepared.")
        return task.result()
    except BaseException:
        abandon(task, job.workers.discard)
        raise
