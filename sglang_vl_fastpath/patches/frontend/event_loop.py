"""Takes a processor's work on videos off the event loop."""

import asyncio
import contextlib
from functools import partial
from typing import Any, cast

import torch

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend import disconnects
from sglang_vl_fastpath.patches.frontend.cache.lifetime import give_a_cache
from sglang_vl_fastpath.patches.frontend.cache.request import with_cache
from sglang_vl_fastpath.patches.frontend.workers import Workers, device_of

_WORKERS = "fastpath_workers"  # on a processor


def get_mm_processor(site: Site, hf_config: upstream.ModelConfig, *args: object, **kwargs: object) -> object:
    owner: upstream.Processor = site.original(hf_config, *args, **kwargs)
    is_ours = any(model.__name__ in hf_config.architectures for model in site.patch.subject.models)
    if is_ours and not kwargs.get("skip_mm_pool"):  # the scheduler's copy prepares no media
        if reason := _uncovered(owner, site.patch.subject):
            site.patch.warn(reason)
            return owner
        try:
            setattr(owner, _WORKERS, Workers(owner, site.patch.traits))
        except Exception as error:  # a processor from remote code need not be copyable
            site.patch.warn(f"the processor cannot be cloned: {error!r}")
            return owner
        if patch := site.patch.sibling("media_cache"):
            give_a_cache(patch, owner)
    return owner


def _uncovered(owner: upstream.Processor, covered: type) -> str | None:
    if "TokenSpace" in type(owner).__name__:
        return "--enable-token-space-processor bypasses the media patches. Drop that flag to use them"
    if type(owner) is not covered:
        return f"SGLang chose {type(owner).__name__} in place of {covered.__name__}"
    if not owner.supports_mm_processor_concurrency:
        return "the processor must run on the event loop"
    return None if device_of(owner) in ("cpu", "cuda") else "the device is not a CPU, CUDA or ROCm"


async def process_mm_data_async(site: Site, self: upstream.Processor, *args: object, **kwargs: object) -> Any:
    request = cast(upstream.Request | None, kwargs.get("request_obj"))
    stock = partial(site.original, self, *args, **kwargs)
    if request is None or not site.patch.ready():
        return await stock()
    if not hasattr(self, _WORKERS):
        if request.video_data:
            site.patch.step_aside("this processor was not built for SGLang's Python server with the patch on")
        return await stock()
    workers: Workers = getattr(self, _WORKERS)
    cached = partial(with_cache, site.patch.sibling("media_cache"), self, request, stock)
    if (
        not request.video_data
    ):  # images stay where stock runs them: on our thread they would queue behind a video
        return await cached()
    site.patch.ran()

    async def prepare() -> object:
        output = await cached()
        if not getattr(request, "mm_hashes", None):  # SGLang 0.5 takes the caller's in their place
            await _hash_early(site, output.mm_items)
        return output

    claim, client = job.Claim(workers), job.current().client
    with job.continued(claim=claim), contextlib.closing(claim):
        return await (prepare() if client is None else disconnects.while_connected(client, prepare(), claim))


async def _hash_early(site: Site, items: list[upstream.Item]) -> None:
    unhashed = [item for item in items if item.pad_value is None]
    on_the_host = all(torch.is_tensor(item.feature) and item.feature.is_cpu for item in items)
    if unhashed and (patch := site.patch.sibling("early_hash")) and patch.takes(on_the_host):

        def hash_all() -> None:
            for item in unhashed:
                item.set_pad_value()

        await asyncio.to_thread(hash_all)


async def load_mm_data(site: Site, self: upstream.Loader, *args: object, **kwargs: object) -> object:
    loaded: upstream.Loaded = await site.original(self, *args, **kwargs)
    videos = [
        video for video in loaded.videos or () if not (isinstance(video, dict) or job.is_stand_in(video))
    ]
    if videos and (claim := job.current().claim):
        await claim.admit(videos)  # only now, so that a slow download holds no room
    return loaded


async def combine_in_a_worker(
    site: Site, self: upstream.Processor, *args: object, **kwargs: object
) -> object:
    claim = job.current().admitted
    if claim is None or claim.workers.combines_on_the_loop:
        return await site.original(self, *args, **kwargs)
    return await claim.run(self.process_and_combine_mm_data, *args, **kwargs)


def cuda_pool(site: Site, self: upstream.Processor, device: str | None) -> object:
    """SGLang 0.5 opens a GPU memory pool even around a video that it prepares on the CPU."""
    if job.current().admitted and self.video_preprocessing_device == "cpu":
        return contextlib.nullcontext()
    return site.original(self, device)


def combine(site: Site, self: upstream.Processor, *args: object, **kwargs: object) -> object:
    try:
        return site.original(self, *args, **kwargs)
    except StopIteration as error:  # asyncio cannot put this into a future, and the request would hang
        raise ValueError(
            "The prompt has more image or video placeholders than the request has media."
        ) from error
