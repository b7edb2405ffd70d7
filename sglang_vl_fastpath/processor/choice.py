"""Has SGLang choose our subclass, and equips the processor that it builds."""

from dataclasses import replace
from typing import Any

from sglang_vl_fastpath.common.families import PROCESSORS
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.log import logger
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import new_options, setup, subclass, trial, upstream
from sglang_vl_fastpath.processor.cache import folders, lifetime
from sglang_vl_fastpath.processor.switches import Switches

_TOKEN_SPACE = "--enable-token-space-processor bypasses our processor. Drop that flag to use it"


def _patches(site: Site) -> list[AppliedPatch]:
    return [patch for family in PROCESSORS if (patch := site.patch.sibling(f"{family.prefix}_processor"))]


def get_mm_processor_cls(site: Site, *args: object, **kwargs: object) -> type | None:
    chosen = site.original(*args, **kwargs)
    rust = getattr(load(upstream.Environment).envs, "SGLANG_RUST_SERVER", None)
    if rust is not None and rust.get():  # which serves media only if it finds SGLang's very class
        return chosen
    return subclass.of(chosen) if any(chosen is patch.subject for patch in _patches(site)) else chosen


def get_mm_processor(site: Site, hf_config: Any, *args: object, **kwargs: object) -> object:
    owner = site.original(hf_config, *args, **kwargs)
    prepares_media = not kwargs.get("skip_mm_pool")  # unlike the scheduler's copy
    if prepares_media:
        folders.sweep()  # what a killed server has left goes, whether or not this one has a cache
    for patch in _patches(site):
        if not any(model.__name__ in hf_config.architectures for model in patch.subject.models):
            continue
        is_ours = getattr(owner, "fastpath_base", None) is patch.subject
        if is_ours and type(owner._processor).__name__ in setup.FAMILIES:
            owner.fastpath_patch = patch
            if prepares_media:
                _equip(patch, owner)
        elif prepares_media and not is_ours:
            name = type(owner).__name__
            _go_without(patch, _TOKEN_SPACE if "TokenSpace" in name else f"SGLang chose its own {name}")
    return owner


def _equip(patch: AppliedPatch, owner: Any) -> None:
    device = str(owner._fast_image_processor_device(owner._processor) or "cpu").partition(":")[0]
    if device not in ("cpu", "cuda"):
        return _go_without(patch, "the device is not a CPU, CUDA or ROCm")
    if unknown := new_options.of_the_server(owner):
        logger.warning(
            "we do not know %s. A trial with small media decides whether our processor serves this server. "
            "Upgrade sglang-vl-fastpath.",
            ", ".join(unknown),
        )
    switches = Switches.around(patch)
    built = setup.build(owner, switches)
    if difference := trial.difference(owner, patch, built):
        built.close()
        owner.fastpath_patch = None
        return patch.warn(f"in a trial, {difference}. Upgrade sglang-vl-fastpath")
    caching = switches.patches.get("media_cache")
    owner.fastpath = replace(built, cache=lifetime.open_a_cache(caching) if caching else None)


def _go_without(patch: AppliedPatch, reason: str) -> None:
    """Switching the family's `_media` patch off is all that `strict` asks for such a server."""
    patch.stand_by(reason)
    if media := Switches.around(patch).patches.get("media"):
        media.warn(reason)
