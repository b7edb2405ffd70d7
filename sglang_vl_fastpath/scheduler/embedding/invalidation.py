"""Drops what was computed from weights, on every route that changes them, and on a flush.

SGLang updates weights in place, so nothing else shows that they have changed. All ranks take these routes.
"""

from typing import Any

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.embedding import cache, carry_over, tower_work


def update(site: Site, *args: object, **kwargs: object) -> object:
    """Drops all embeddings after a weight update."""
    try:
        return site.original(*args, **kwargs)
    finally:  # an update that fails may have changed some weights
        _after_new_weights(site.patch)


def lora(site: Site, self: Any, *args: object, **kwargs: object) -> object:
    """Drops all embeddings after a LoRA adapter has changed, unless the tower has no LoRA layer."""
    try:
        return site.original(self, *args, **kwargs)
    finally:
        tower = getattr(self.tp_worker.model_runner.model, "visual", None)
        if tower is not None and any("LoRA" in type(module).__name__ for module in tower.modules()):
            _after_new_weights(site.patch)


def flush_request(site: Site, *args: object, **kwargs: object) -> object:
    """Erases the kept embeddings, even if SGLang puts the flush off or refuses it."""
    cache.clear()
    return site.original(*args, **kwargs)


def flush(site: Site, *args: object, **kwargs: object) -> object:
    """Erases the kept embeddings and, once SGLang has flushed, its embedding cache too."""
    cache.clear()
    if is_flushed := site.original(*args, **kwargs):
        tower_work.reset()
        if site.patch.sibling("fresh_embeddings"):
            _empty_sglangs_cache()  # SGLang 0.5 leaves it full
    return is_flushed


def _after_new_weights(patch: AppliedPatch) -> None:
    carry_over.drop_all()
    cache.clear()
    tower_work.reset()
    fix = patch.sibling("fresh_embeddings")
    if fix and _empty_sglangs_cache():
        fix.count_fast()


def _empty_sglangs_cache() -> bool:
    """Empties SGLang's own embedding cache, and returns whether it had any entry."""
    sglangs_cache = load(upstream.Schedule).embedding_cache
    if sglangs_cache is None or len(sglangs_cache) == 0:
        return False
    sglangs_cache.clear()
    return True
