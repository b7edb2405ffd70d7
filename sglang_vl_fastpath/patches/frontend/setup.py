"""Gives a processor, when SGLang has built it, what its stages need: threads, a cache and a kernel."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from sglang_vl_fastpath.media.cache.folders import sweep
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import describing, upstream
from sglang_vl_fastpath.patches.families import PROCESSORS
from sglang_vl_fastpath.patches.frontend import byte_pixels, event_loop, pixel_setup
from sglang_vl_fastpath.patches.frontend.cache.lifetime import give_a_cache
from sglang_vl_fastpath.patches.frontend.workers import device_of
from sglang_vl_fastpath.patches.model import Model


def get_mm_processor(site: Site, hf_config: upstream.ModelConfig, *args: object, **kwargs: object) -> object:
    owner: upstream.Processor = site.original(hf_config, *args, **kwargs)
    if kwargs.get("skip_mm_pool"):  # the scheduler's copy prepares no media
        return owner
    sweep()  # what a killed server has left goes, whether or not this one has a cache
    for family in PROCESSORS:
        pipeline = site.patch.sibling(f"{family.prefix}_pipeline")
        if pipeline and any(model.__name__ in hf_config.architectures for model in pipeline.subject.models):
            _equip(pipeline, family.prefix, owner, describing.of_processor(hf_config, owner))
        if pixels := site.patch.sibling(f"{family.prefix}_pixels"):
            pixel_setup.build_kernel(pixels, owner)
    return owner


def _equip(pipeline: AppliedPatch, prefix: str, owner: upstream.Processor, model: Model) -> None:
    stages = map(pipeline.sibling, (f"{prefix}_media", "media_cache", "byte_pixels"))
    media, cache, as_bytes = (one if one and not one.record.models.why_not(model) else None for one in stages)
    if "TokenSpace" in type(owner).__name__:
        reason = "--enable-token-space-processor bypasses the media patches. Drop that flag to use them"
        corrections = pipeline.sibling(f"{prefix}_corrections")
        if corrections:
            corrections.idle = reason  # so that the summary leaves out the fixes
        return _go_without(
            reason, media, cache, as_bytes, corrections and corrections.sibling(f"{prefix}_checks")
        )
    if type(owner.io_executor) is ThreadPoolExecutor:  # which, unlike SGLang's own, drops a request's state
        _pass_the_context(owner.io_executor, "submit")
        if owner.mm_processor_executor:
            _pass_the_context(owner.mm_processor_executor, "run")
    if uncovered := _uncovered(owner, pipeline.subject):
        return _go_without(uncovered, media, cache, as_bytes)
    if media:
        event_loop.give_workers(media, owner)
    if cache:
        give_a_cache(cache, owner)
    if as_bytes:
        byte_pixels.equip(as_bytes, owner)


def _uncovered(owner: upstream.Processor, covered: type) -> str | None:
    if type(owner) is not covered:
        return f"SGLang chose {type(owner).__name__} in place of {covered.__name__}"
    return None if device_of(owner) in ("cpu", "cuda") else "the device is not a CPU, CUDA or ROCm"


def _go_without(reason: str, media: AppliedPatch | None, *others: AppliedPatch | None) -> None:
    """Switching the family's `_media` patch off is all that `strict` asks for such a processor."""
    if media:
        media.warn(reason)
    for patch in filter(None, others):
        patch.stand_by(reason)


def _pass_the_context(executor: object, method: str) -> None:
    start = getattr(executor, method)
    setattr(executor, method, lambda *call, **options: start(copy_context().run, *call, **options))
