"""Has SGLang choose our subclass of its processor, and equips the processor that it builds."""

import functools
from dataclasses import replace
from typing import Any

from sglang_vl_fastpath.common import time_steps
from sglang_vl_fastpath.common.families import PROCESSORS, TOWERS
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import setup
from sglang_vl_fastpath.processor.artifacts import ArtifactMethods
from sglang_vl_fastpath.processor.cache import folders, lifetime
from sglang_vl_fastpath.processor.hooks import switching, trial, upstream
from sglang_vl_fastpath.processor.inputs import unknown_options
from sglang_vl_fastpath.processor.models import registry
from sglang_vl_fastpath.processor.processor import FastpathProcessor
from sglang_vl_fastpath.telemetry.log import logger

_TOKEN_SPACE = "--enable-token-space-processor bypasses our processor. Drop that flag to use it"


def get_mm_processor_cls(site: Site, *args: object, **kwargs: object) -> type | None:
    """Returns our subclass of the class that SGLang has chosen, if that is one of our families'."""
    chosen = site.original(*args, **kwargs)
    rust_server = getattr(upstream.load(upstream.Environment).envs, "SGLANG_RUST_SERVER", None)
    if rust_server is not None and rust_server.get():  # it serves media only if it finds SGLang's very class
        return chosen
    if any(chosen is patch.subject for patch in _processor_patches(site)):
        return _subclass_of(chosen)
    return chosen


def get_mm_processor(site: Site, hf_config: upstream.HfConfig, *args: object, **kwargs: object) -> object:
    """Returns the processor that SGLang has built, with its state if it is ours."""
    processor = site.original(hf_config, *args, **kwargs)
    prepares_media = not kwargs.get("skip_mm_pool")  # the scheduler's copy only computes positions
    if prepares_media:
        folders.sweep()  # what a killed server has left goes, whether or not this one has a cache
    for patch in _processor_patches(site):
        if not any(model.__name__ in hf_config.architectures for model in patch.subject.models):
            continue
        if getattr(processor, "fastpath_base", None) is not patch.subject:
            if prepares_media:
                name = type(processor).__name__
                _go_without(patch, _TOKEN_SPACE if "TokenSpace" in name else f"SGLang chose its own {name}")
        elif registry.is_known(processor._processor):
            processor.fastpath_switches = functools.partial(switching.switches_for_a_request, patch, False)
            if prepares_media:
                _equip(patch, processor)
    return processor


def _processor_patches(site: Site) -> list[AppliedPatch]:
    patches = (site.patch.sibling(f"{family.prefix}_processor") for family in PROCESSORS)
    return [patch for patch in patches if patch]


@functools.cache
def _subclass_of(base: type) -> type:
    """Returns our subclass. It has its base's names, which SGLang hashes into the identity of every item."""
    bases: tuple[type, ...] = (FastpathProcessor, base)
    if hasattr(base, "artifact_modality"):
        bases = (FastpathProcessor, ArtifactMethods, base)
    return type(base.__name__, bases, {"__module__": base.__module__, "fastpath_base": base})


def _equip(patch: AppliedPatch, processor: Any) -> None:
    """Gives the processor its state, if it passes the trial."""
    device = str(processor._fast_image_processor_device(processor._processor) or "cpu").partition(":")[0]
    if device not in ("cpu", "cuda"):
        _go_without(patch, "the device is not a CPU, CUDA or ROCm")
        return
    if unknown := unknown_options.in_server(processor):
        logger.warning(
            "we do not know %s. A trial with small media decides whether our processor serves this server. "
            "Upgrade sglang-vl-fastpath.",
            ", ".join(unknown),
        )
    may_send_bytes = switching.may_send_bytes(patch)
    switches = switching.switches_of(patch)
    state = setup.build_state(processor, switches if may_send_bytes else switches.without("byte_pixels"))
    if difference := trial.find_difference(processor, state, switches):
        state.workers.close()
        del processor.fastpath_switches
        patch.disable(f"in a trial, {difference}. Upgrade sglang-vl-fastpath", fatal=True)
        return
    if "media_cache" in switches:
        state = replace(state, cache=lifetime.open_cache(switches.patches["media_cache"]))
    if steps_patch := patch.sibling("frame_steps"):
        state = replace(state, why_steps_stay_together=_why_steps_stay_together(steps_patch, processor))
    processor.fastpath = state
    processor.fastpath_switches = functools.partial(switching.switches_for_a_request, patch, may_send_bytes)


def _why_steps_stay_together(patch: AppliedPatch, processor: Any) -> str | None:
    """Returns None if the model's tower encodes each time step of a video by itself."""
    towers = {family.model_class: family for family in TOWERS.values()}
    for model in processor.models:
        if model.__name__ in processor.hf_config.architectures:
            for base in model.__mro__:
                if base.__name__ in towers:
                    return time_steps.why_they_stay_together(patch, towers[base.__name__])
    return "the model's tower is not one that it knows"


def _go_without(patch: AppliedPatch, reason: str) -> None:
    """Leaves the server to SGLang's processor.

    `strict` then asks only that the `_media` patch be switched off.
    """
    patch.disable(reason, fatal=False)
    if media_patch := switching.switches_of(patch).patches.get("media"):
        media_patch.disable(reason, fatal=True)
