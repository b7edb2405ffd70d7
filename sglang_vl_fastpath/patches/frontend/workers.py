"""The threads that prepare videos for one of SGLang's processors, and the memory that those may hold."""

import asyncio
import contextlib
import copy
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar, cast

import torch

from sglang_vl_fastpath.media.admission import Admission, Lane, Release, held_bytes
from sglang_vl_fastpath.media.memory import memory_limit
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import is_reader
from sglang_vl_fastpath.patches.fixes import qwen3_video_size
from sglang_vl_fastpath.patches.fixes.call import CALL
from sglang_vl_fastpath.patches.frontend.clips import on_gpu
from sglang_vl_fastpath.patches.reporting.figures import ADMISSION_WAIT

_T = TypeVar("_T")
_SHARE_OF_MEMORY = 4  # videos in preparation may hold a quarter
_USUAL_FPS = 2
_USUAL_CLIP_PIXELS = 64 << 20
_USUAL_QWEN2_TOTAL_PIXELS = 90 << 20


class Workers:
    """Runs a video's processor call in SGLang's executor or, where that has none, in one thread of ours."""

    def __init__(self, owner: upstream.Processor, traits: Mapping[str, bool]) -> None:
        self._owner: upstream.Processor = weakref.proxy(owner)
        self._executor = owner.mm_processor_executor or _OneThread(owner, traits["media_thread_pools"])
        # Destroying a GPU memory pool aborts the process while another thread is inside one.
        self.combines_on_the_loop = (
            traits["cuda_pool_per_call"]
            and owner.mm_processor_executor is None
            and device_of(owner) == "cuda"
            and owner.video_preprocessing_device is None
            and not owner.keep_mm_features_on_device
        )
        self.decodes_at_once = owner.mm_io_worker_num
        processes = load(upstream.Context).get_serving().tokenizer_worker_num
        self._host = Admission(memory_limit() // _SHARE_OF_MEMORY // processes)
        # On a GPU a further clip would only wait for a worker, in the scheduler's memory.
        self._gpu = Lane(owner.mm_processor_worker_num)

    async def admit(self, videos: list[object]) -> Release:
        readers = [video for video in videos if is_reader(video)]  # other frames are in memory already
        start = time.monotonic()
        try:
            if any(map(on_gpu, readers)):
                return await self._gpu.enter(1)
            return await self._host.enter(sum(map(self._held_bytes, readers)))
        finally:  # also for a client that gave up waiting
            ADMISSION_WAIT.observe(time.monotonic() - start)

    async def run(self, function: Callable[..., _T]) -> _T:
        return await self._executor.run(function)

    def discard(self, result: object) -> None:
        discard(self._owner, result)

    def _held_bytes(self, video: upstream.Reader) -> int:
        processor, config = getattr(self._owner._processor, "video_processor", None), self._owner.video_config
        most = max(_USUAL_CLIP_PIXELS, (getattr(processor, "size", None) or {}).get("longest_edge") or 0)
        if type(processor).__name__ == "Qwen2VLVideoProcessor":  # its own limit is for one frame
            most = 2 * config.get("total_pixels", _USUAL_QWEN2_TOTAL_PIXELS)
        if (call := CALL.get()) and qwen3_video_size.is_on(call):
            most = max(most, qwen3_video_size.clip_pixels(call))
        shape = getattr(video._decoder, "metadata", None)
        if not (shape and shape.height and shape.width and video.avg_fps):
            return held_bytes(most, 1, 1, most)
        frames = config.get("nframes") or len(video) / video.avg_fps * config.get("fps", _USUAL_FPS)
        asked = (options.get("nframes", 0) for options in (call.options["video"] if call else ()))
        return held_bytes(min(max(frames, 4, *asked), len(video)), shape.height, shape.width, most)


def discard(owner: upstream.Processor, result: object) -> None:
    """Give back the room in the CUDA IPC pool that a result holds, since it will never be sent."""
    # A step returns a tuple, which may have a list of items, and the whole preparation an Output.
    parts = result if isinstance(result, tuple) else [cast(upstream.Output, result).mm_items]
    kind = load(upstream.Items).MultimodalDataItem
    for item in (item for part in parts if isinstance(part, list) for item in part if isinstance(item, kind)):
        for value in (item.feature, item.precomputed_embeddings):
            if isinstance(value, load(upstream.CudaIpc).CudaIpcTensorTransportProxy):
                cast(upstream.IpcPool, owner.cudaipc_mmfeature_pool).cancel_proxy(value)


@contextlib.contextmanager
def discarded_on_error(owner: upstream.Processor, output: upstream.Output) -> Iterator[None]:
    try:
        yield
    except BaseException:
        discard(owner, output)
        raise


def device_of(owner: upstream.Placement) -> str:
    """The kind of device on which an SGLang processor prepares images."""
    return str(owner._fast_image_processor_device(owner._processor) or "cpu").partition(":")[0]


class _OneThread:
    """Like SGLang's executor, which exists only from two workers on. It selects the processor's GPU."""

    def __init__(self, owner: upstream.Processor, has_thread_pools: bool) -> None:
        self._processor = copy.deepcopy(owner._processor)  # now, while nothing can be using the tokenizer
        name = "fastpath-media"
        self._pool: Executor
        if has_thread_pools:
            setup = cast(upstream.ThreadSetup, owner)
            self._pool = load(upstream.ThreadPools).MediaThreadPool(
                1,
                name,
                initializer=setup._worker_thread_initializer(),
                prepare_task=setup._worker_task_setup(),
            )
        elif device_of(owner) == "cuda" and torch.cuda.is_available():
            self._pool = ThreadPoolExecutor(1, name, torch.cuda.set_device, (owner.server_args.base_gpu_id,))
        else:
            self._pool = ThreadPoolExecutor(1, name)

    async def run(self, function: Callable[..., _T]) -> _T:
        return await asyncio.wrap_future(self._pool.submit(function, processor=self._processor))
