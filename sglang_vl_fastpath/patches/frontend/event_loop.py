"""`qwen_media` and `glm_media`: take a processor's work on videos off the event loop."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend import disconnects
from sglang_vl_fastpath.patches.frontend.workers import Workers

_WORKERS = "fastpath_workers"  # on a processor


def give_workers(patch: AppliedPatch, owner: upstream.Processor) -> None:
    try:
        setattr(owner, _WORKERS, Workers(owner, patch.traits))
    except Exception as error:  # a processor from remote code need not be copyable
        patch.warn(f"the processor cannot be cloned: {error!r}")


async def serve(
    patch: AppliedPatch | None,
    owner: upstream.Processor,
    request: upstream.Request,
    work: Callable[[], Awaitable[upstream.Output]],
) -> upstream.Output:
    """Images stay where stock runs them: on our thread they would queue behind a video."""
    if patch is None or not request.video_data:
        return await work()
    if not hasattr(owner, _WORKERS):
        patch.step_aside("this processor was not built for SGLang's Python server with the patch on")
        return await work()
    patch.ran()
    claim, client = job.Claim(getattr(owner, _WORKERS)), job.current().client
    with job.JOB.holding(replace(job.current(), claim=claim)), contextlib.closing(claim):
        return await (work() if client is None else disconnects.while_connected(client, work(), claim))


async def admit(loaded: upstream.Loaded) -> None:
    videos = [one for one in loaded.videos or () if not (isinstance(one, dict) or job.is_stand_in(one))]
    if videos and (claim := job.current().claim):
        await claim.admit(videos)


def cuda_pool(site: Site, self: upstream.Processor, device: str | None) -> object:
    """SGLang 0.5 opens a GPU memory pool even around a video that it prepares on the CPU."""
    if job.current().admitted and self.video_preprocessing_device == "cpu":
        return contextlib.nullcontext()
    return site.original(self, device)
