"""The scheduler's side of `early_prefill`: whether it can serve, and the counts that hide early requests.

`processor/early` explains the patch. To the scheduler, an early request is a plain one that ends at once.
"""

from typing import Any

from sglang_vl_fastpath.common.item_marks import EARLY, PREFILLED, EarlyPrefillTerms
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.embedding import frame_slices, ranks


def terms(patch: AppliedPatch | None, scheduler: upstream.Prefilling) -> EarlyPrefillTerms:
    if patch is None:
        return EarlyPrefillTerms("a scheduler lacks it. See that one's log for the reason")
    # With that interval, each further prefill would wait for the running requests' decode steps.
    most_requests = 1 if scheduler.prefill_decode_interval else scheduler.max_running_requests
    return EarlyPrefillTerms(_why_not(patch, scheduler), scheduler.page_size, most_requests)


def _why_not(patch: AppliedPatch, scheduler: upstream.Prefilling) -> str | None:
    context = load(upstream.Context)
    parallel: Any = context.get_parallel()
    if scheduler.tree_cache.disable:
        return "the server has no prefix cache"
    if scheduler.is_hybrid_ssm or scheduler.is_hybrid_swa:
        return "the model has recurrent or sliding-window layers"
    if scheduler.enable_hicache_storage:
        return "the prefix cache has a storage tier"
    if scheduler.disaggregation_mode.name != "NULL" or context.get_disagg().language_only:
        return "the server is disaggregated"
    if parallel.dp_size > 1 or parallel.pp_size > 1:
        return "the server is data-parallel or pipeline-parallel"
    if not scheduler.spec_algorithm.is_none():
        return "the server decodes speculatively"
    if scheduler.input_blocker is not None:  # it would hold an early request until the real one is ready
        return "SGLANG_ENABLE_COLOCATED_BATCH_GEN is set"
    # Only `frame_slices` can go on in the middle of a video, and never caches its start as the whole.
    once_patch = patch.sibling("encode_once")
    slices_patch = patch.sibling("frame_slices")
    if once_patch is None or slices_patch is None or not ranks.are_known_to_have(once_patch):
        return "it needs encode_once and frame_slices on every rank"
    encode = getattr(scheduler.tp_worker.model_runner.model, "get_video_feature", None)
    return frame_slices.why_not(slices_patch, encode)


def enqueue(
    site: Site, self: object, req: upstream.CountedRequest, *args: object, **kwargs: object
) -> object:
    """Keeps an early request out of the histograms and the log of requests' times."""
    if EARLY in _marks_of(req):
        req.time_stats.enable_metrics = False
        req.has_log_time_stats = True
    return site.original(self, req, *args, **kwargs)


def prefill_stats(site: Site, cls: type, adder: Any, *args: object, **kwargs: object) -> object:
    """Returns a prefill batch's counts. What a request's own early requests have computed is no cache hit."""
    stats = site.original(cls, adder, *args, **kwargs)
    for req in adder.can_run_list:
        marks = _marks_of(req)  # they are removed here, since only a request's first chunk has hits
        uncounted = 0
        if marks.pop(EARLY, False):
            uncounted = req.cached_tokens  # the real request will find these too
        elif prefilled := marks.pop(PREFILLED, None):
            start, stop = prefilled
            uncounted = max(min(req.cached_tokens, stop) - start, 0)
            req.cached_tokens -= uncounted
            req.cached_tokens_device = max(req.cached_tokens_device - uncounted, 0)
        stats.log_hit_tokens = max(stats.log_hit_tokens - uncounted, 0)
        stats.log_device_hit_tokens = max(stats.log_device_hit_tokens - uncounted, 0)
    return stats


def _marks_of(req: upstream.CountedRequest) -> dict[str, Any]:
    """Returns the data of the request's first item. A client's preprocessed input may hold any key."""
    items = req.multimodal_inputs.mm_items if req.multimodal_inputs else None
    return items[0].model_specific_data if items and items[0].format.name == "NORMAL" else {}
