"""Adapters that take the Qwen and GLM processors' video work off the event loop."""

import asyncio
import contextlib
from contextvars import ContextVar
from typing import Any

import torch

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches.frontend.workers import Job, Workers, current_job, device_of

_POLL_SECONDS = 0.25
_client: ContextVar[Any] = ContextVar("fastpath_client", default=None)


def get_mm_processor(site: Site, hf_config: Any, *args: Any, **kwargs: Any) -> Any:
    owner = site.original(hf_config, *args, **kwargs)
    is_ours = any(model.__name__ in hf_config.architectures for model in site.patch.subject.models)
    if is_ours and not kwargs.get("skip_mm_pool"):  # the scheduler's copy prepares no media
        if reason := _uncovered(owner, site.patch.subject):
            site.patch.warn(reason)
            return owner
        try:
            owner.fastpath_workers = Workers(owner)
        except Exception as error:  # a processor from remote code need not be copyable
            site.patch.warn(f"the processor cannot be cloned: {error!r}")
    return owner


def _uncovered(owner: Any, covered: Any) -> str | None:
    if "TokenSpace" in type(owner).__name__:
        return "--enable-token-space-processor bypasses the media patches. Drop that flag to use them"
    if type(owner) is not covered:
        return f"SGLang chose {type(owner).__name__} in place of {covered.__name__}"
    if not owner.supports_mm_processor_concurrency:
        return "the processor must run on the event loop"
    return None if device_of(owner) in ("cpu", "cuda") else "the device is not a CPU, CUDA or ROCm"


async def process_mm_data_async(site: Site, self: Any, *args: Any, **kwargs: Any) -> Any:
    # Images stay where stock runs them. On our thread they would queue behind a video.
    if not getattr(kwargs.get("request_obj"), "video_data", None) or not site.patch.ready():
        return await site.original(self, *args, **kwargs)
    if not hasattr(self, "fastpath_workers"):
        site.patch.step_aside("this processor was not built for SGLang's Python server with the patch on")
        return await site.original(self, *args, **kwargs)
    site.patch.ran()
    job = Job(self.fastpath_workers)
    token = current_job.set(job)
    try:
        work = _prepare(site, self, *args, **kwargs)
        client = _client.get()
        return await (work if client is None else _while_connected(client, work, job))
    finally:
        job.close()
        current_job.reset(token)


async def _prepare(site: Site, self: Any, *args: Any, **kwargs: Any) -> Any:
    output = await site.original(self, *args, **kwargs)
    items = [item for item in output.mm_items if item.pad_value is None]
    on_the_host = all(torch.is_tensor(item.feature) and item.feature.is_cpu for item in output.mm_items)
    has_own_hashes = getattr(kwargs["request_obj"], "mm_hashes", None)  # SGLang 0.5 takes the caller's
    if items and on_the_host and not has_own_hashes and (hashing := site.patch.sibling("early_hash")):
        hashing.ran()
        await asyncio.to_thread(lambda: [item.set_pad_value() for item in items])
    return output


async def load_mm_data(site: Site, self: Any, *args: Any, **kwargs: Any) -> Any:
    loaded = await site.original(self, *args, **kwargs)
    videos = [video for video in loaded.videos or () if not isinstance(video, dict)]
    if videos and (job := current_job.get()):
        await job.admit(videos)  # only now, so that a slow download holds no room
        for video in videos:
            if hasattr(video, "get_frames_as_tensor"):
                video.fastpath_job = job  # a context variable would not reach every release's threads
    return loaded


async def combine_in_a_worker(site: Site, self: Any, *args: Any, **kwargs: Any) -> Any:
    job = current_job.get()
    if job is None or not job.is_admitted or job.workers.combines_on_the_loop:
        return await site.original(self, *args, **kwargs)
    return await job.run(self.process_and_combine_mm_data, *args, **kwargs)


def cuda_pool(site: Site, self: Any, device: Any) -> Any:
    """SGLang 0.5 opens a GPU memory pool even around a video that it prepares on the CPU."""
    job = current_job.get()
    if job is not None and job.is_admitted and self.video_preprocessing_device == "cpu":
        return contextlib.nullcontext()
    return site.original(self, device)


def combine(site: Site, self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return site.original(self, *args, **kwargs)
    except StopIteration as error:  # asyncio cannot put this into a future, and the request would hang
        raise ValueError(
            "The prompt has more image or video placeholders than the request has media."
        ) from error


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
        job.abandon(task)
        raise
