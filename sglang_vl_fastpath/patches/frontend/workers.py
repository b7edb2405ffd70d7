"""The threads that prepare videos for one SGLang processor, and one request's claim on them."""

import asyncio
import copy
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any

import torch

from sglang_vl_fastpath.media.admission import Admission, Lane, Release, held_bytes, memory_limit
from sglang_vl_fastpath.patches.frontend.clips import on_gpu

_SHARE_OF_MEMORY = 4  # videos in preparation may hold a quarter
_USUAL_FPS = 2
_USUAL_CLIP_PIXELS = 64 << 20
_USUAL_QWEN2_TOTAL_PIXELS = 90 << 20


class Workers:
    """Runs a video's processor call in SGLang's executor or, where that has none, in one thread of ours."""

    def __init__(self, owner: Any) -> None:
        from sglang.srt.runtime_context import get_serving

        self._owner = weakref.proxy(owner)
        self.executor = owner.mm_processor_executor or _OneThread(owner)
        # SGLang 0.5 destroys a GPU memory pool after each call, which aborts while another thread is in one.
        self.combines_on_the_loop = (
            not hasattr(owner, "_worker_task_setup")
            and owner.mm_processor_executor is None
            and device_of(owner) == "cuda"
            and owner.video_preprocessing_device is None
            and not owner.keep_mm_features_on_device
        )
        self.decodes_at_once: int = owner.mm_io_worker_num
        self._host = Admission(memory_limit() // _SHARE_OF_MEMORY // get_serving().tokenizer_worker_num)
        # On a GPU a further clip would only wait for a worker, in the scheduler's memory.
        self._gpu = Lane(owner.mm_processor_worker_num)

    async def admit(self, videos: Sequence[Any]) -> Release:
        if any(map(on_gpu, videos)):
            return await self._gpu.enter(1)
        return await self._host.enter(sum(map(self._held_bytes, videos)))

    def discard(self, result: Any) -> None:
        """Give back the room in the CUDA IPC pool that a result holds, since it will never be sent."""
        pool = getattr(self._owner, "cudaipc_mmfeature_pool", None)
        items = result[0] if isinstance(result, tuple) else getattr(result, "mm_items", ())
        if pool is None or not isinstance(items, list):
            return
        for item in items:
            for value in (item.feature, item.precomputed_embeddings):
                if type(value).__name__ == "CudaIpcTensorTransportProxy":
                    pool.cancel_proxy(value)

    def _held_bytes(self, video: Any) -> int:
        if not hasattr(video, "get_frames_as_tensor"):
            return 0  # its frames are in memory already
        processor = getattr(self._owner._processor, "video_processor", None)
        most = max(_USUAL_CLIP_PIXELS, (getattr(processor, "size", None) or {}).get("longest_edge") or 0)
        if type(processor).__name__ == "Qwen2VLVideoProcessor":  # its own limit is for one frame
            most = 2 * self._owner.video_config.get("total_pixels", _USUAL_QWEN2_TOTAL_PIXELS)
        shape = getattr(video._decoder, "metadata", None)
        if not (shape and shape.height and shape.width and video.avg_fps):
            return held_bytes(most, 1, 1, most)
        config = self._owner.video_config
        frames = config.get("nframes") or len(video) / video.avg_fps * config.get("fps", _USUAL_FPS)
        return held_bytes(min(max(frames, 4), len(video)), shape.height, shape.width, most)


class Job:
    """The videos of one request, from loading until the processor returns.

    A request without a video has no job: SGLang's cache shares its work with other requests.
    """

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._closed = False
        self._release: Release | None = None

    @property
    def is_admitted(self) -> bool:
        return self._release is not None

    async def admit(self, videos: Sequence[Any]) -> None:
        """Held until the job closes, so that decoded clips cannot pile up in front of the workers."""
        if not self.is_admitted:
            self._release = await self.workers.admit(videos)

    async def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` in a worker, with that worker's `processor`."""
        context = copy_context()

        def call(processor: Any) -> Any:
            self.raise_if_closed()
            return context.run(function, *args, processor=processor, **kwargs)

        task = asyncio.ensure_future(self.workers.executor.run(call))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.abandon(task)
            raise

    def abandon(self, task: asyncio.Future[Any]) -> None:
        """Nobody waits for `task`, and it may finish all the same."""

        def finished(done: asyncio.Future[Any]) -> None:
            if not done.cancelled() and done.exception() is None:
                self.workers.discard(done.result())

        task.add_done_callback(finished)

    def close(self) -> None:
        self._closed = True
        if self._release is not None:
            self._release()

    def raise_if_closed(self) -> None:
        """Threads call this between chunks: nobody waits for the result of a closed job."""
        if self._closed:
            raise ValueError("The request was cancelled while its media was being prepared.")


current_job: ContextVar[Job | None] = ContextVar("fastpath_job", default=None)


def device_of(owner: Any) -> str:
    """The kind of device on which an SGLang processor prepares images."""
    return str(owner._fast_image_processor_device(owner._processor) or "cpu").partition(":")[0]


class _OneThread:
    """Like SGLang's executor, which exists only from two workers on."""

    def __init__(self, owner: Any) -> None:
        self._processor = copy.deepcopy(owner._processor)  # now, while nothing can be using the tokenizer
        self._pool = _thread_on_the_processors_gpu(owner)

    async def run(self, function: Callable[..., Any]) -> Any:
        return await asyncio.wrap_future(self._pool.submit(function, processor=self._processor))


def _thread_on_the_processors_gpu(owner: Any) -> Executor:
    name = "fastpath-media"
    if hasattr(owner, "_worker_task_setup"):  # from 1.0 on
        from sglang.srt.multimodal.media_budget import MediaThreadPool

        setup = {
            "initializer": owner._worker_thread_initializer(),
            "prepare_task": owner._worker_task_setup(),
        }
        return MediaThreadPool(1, name, **setup)
    if device_of(owner) == "cuda" and torch.cuda.is_available():
        return ThreadPoolExecutor(1, name, torch.cuda.set_device, (owner.server_args.base_gpu_id,))
    return ThreadPoolExecutor(1, name)
