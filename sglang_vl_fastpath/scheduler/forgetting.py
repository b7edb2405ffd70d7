"""Drops what was computed from weights, on every route that changes them, and on a flush.

SGLang updates weights in place, so nothing else shows that they have changed. All ranks take these routes.
"""

from typing import Any

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import counting, embedding_cache, held, upstream


def update(site: Site, *args: object, **kwargs: object) -> object:
    try:
        return site.original(*args, **kwargs)
    finally:  # an update that fails may have changed some weights
        _after_new_weights(site.patch)


def lora(site: Site, self: Any, *args: object, **kwargs: object) -> object:
    """Most adapters leave the tower alone, and then its embeddings stay."""
    try:
        return site.original(self, *args, **kwargs)
    finally:
        tower = getattr(self.tp_worker.model_runner.model, "visual", None)
        if tower is not None and any("LoRA" in type(module).__name__ for module in tower.modules()):
            _after_new_weights(site.patch)


def flush_request(site: Site, *args: object, **kwargs: object) -> object:
    """A flush is how users erase their media, so ours goes even if SGLang puts it off or refuses it."""
    embedding_cache.forget()
    return site.original(*args, **kwargs)


def flush(site: Site, *args: object, **kwargs: object) -> object:
    embedding_cache.forget()
    if is_flushed := site.original(*args, **kwargs):
        counting.forget()
        if site.patch.sibling("fresh_embeddings"):
            _empty_sglangs_cache()  # which SGLang 0.5 leaves full
    return is_flushed


def _after_new_weights(patch: AppliedPatch) -> None:
    held.drop_all()
    embedding_cache.forget()
    counting.forget()
    fix = patch.sibling("fresh_embeddings")
    if fix and _empty_sglangs_cache():
        fix.ran()


def _empty_sglangs_cache() -> bool:
    """Whether it had anything."""
    cache = load(upstream.Schedule).embedding_cache
    had_some = cache is not None and len(cache) > 0
    if had_some:
        cache.clear()
    return had_some
