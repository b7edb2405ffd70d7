"""An `--encoder-only` server prepares media without SGLang's processor. This gives it the same path."""

import asyncio
from functools import partial
from typing import Any

import torch
from transformers import AutoProcessor, BatchFeature

from sglang_vl_fastpath.common import describing
from sglang_vl_fastpath.common.families import QWEN
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import figures, items, pipeline, short_way, upstream
from sglang_vl_fastpath.processor.cache import folders, lifetime
from sglang_vl_fastpath.processor.cache.entries import joined
from sglang_vl_fastpath.processor.cache.sources import Source
from sglang_vl_fastpath.processor.checks import diagnosis
from sglang_vl_fastpath.processor.job import Job, Placement, Wanted
from sglang_vl_fastpath.processor.packing import Packing
from sglang_vl_fastpath.processor.pixels import FEATURES
from sglang_vl_fastpath.processor.plan import USUAL_RATE
from sglang_vl_fastpath.processor.qwen import Qwen25
from sglang_vl_fastpath.processor.reading import Reader
from sglang_vl_fastpath.processor.routes import TENANT
from sglang_vl_fastpath.processor.setup import (
    FAMILIES,
    Setup,
    context_length,
    family_for,
    try_the_png_decoder,
)
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.wanting import are_covered, wanted_of
from sglang_vl_fastpath.processor.workers import Workers

_NOT_HERE = ("byte_pixels", "early_hash", "media", "chat_prefix")  # its features go straight to its own tower
_LOADERS = 4


def built(site: Site, self: Any, *args: object, **kwargs: object) -> None:
    site.original(self, *args, **kwargs)
    folders.sweep()
    hf_config = self.model_config.hf_config
    # SGLang has no encoder server for our GLM families.
    if self._model_preprocessor or describing.processor_family(hf_config.architectures) is not QWEN:
        return
    load(upstream.Choice), load(upstream.Stopping)  # the stages arrive with the HTTP process's modules
    try:
        self.fastpath_whole = whole = _whole_processor(self)
    except (OSError, ValueError) as error:
        return site.patch.warn(f"transformers cannot load the model's processor ({error})")
    if type(whole).__name__ in FAMILIES and (patch := site.patch.sibling("qwen_processor")):
        self.fastpath = _setup(self, patch, whole)


def _whole_processor(self: upstream.Preprocessor) -> Any:
    context: Any = load(upstream.Context)
    settings = context.get_model()
    whole = AutoProcessor.from_pretrained(
        context.get_serving().tokenizer_path or settings.model_path,
        trust_remote_code=settings.trust_remote_code,
        revision=settings.revision,
    )
    whole.image_processor, whole.video_processor = self.image_processor, self.video_processor
    return whole


def _setup(self: upstream.Preprocessor, patch: AppliedPatch, whole: Any) -> Setup:
    family, switches = family_for(self.model_config.hf_config, whole), Switches.around(patch)
    if isinstance(family, Qwen25):  # here stock assumes the rate that it was asked for
        family.assumed_rate = self.vision_config["video"].get("fps") or USUAL_RATE
    if "pixels" in switches:
        CPU_KERNEL.build(torch.float32.itemsize, whole.image_processor.patch_size)
    try_the_png_decoder(switches)
    cache, caching = None, switches.patches.get("media_cache")
    if caching and self.use_image_processor_gpu:
        caching.stand_by("SGLANG_ENCODER_IMAGE_PROCESSOR_USE_GPU keeps the features on the card")
    elif caching:
        parallel: Any = load(upstream.Context).get_parallel()
        cache = lifetime.open_a_cache(caching, parallel.tp_size * parallel.dp_size)  # each rank has its own
    workers = Workers(
        self.io_executor,
        _LOADERS,
        lambda work: asyncio.wrap_future(self.preproc_executor.submit(work)),
        1,
        None,
    )
    return Setup(family, workers, None, context_length(self.model_config.hf_config), cache)


async def _prepare(kind: str, site: Site, self: Any, mm_items: object, *args: object) -> object:
    setup, patch = getattr(self, "fastpath", None), site.patch.sibling("qwen_processor")
    if not (setup and patch and isinstance(mm_items, list) and mm_items and all(map(_is_one_item, mm_items))):
        return await site.original(self, mm_items, *args)
    job = _job(self, setup, Switches.around(patch).without(*_NOT_HERE))
    wanted = wanted_of(job, kind, mm_items, None, takes_dicts=True)
    if kind == "video" and not are_covered(job, wanted):
        return await site.original(self, mm_items, *args)
    job.switches.count(["checks"])
    with diagnosis.naming_bad_media(job.switches):
        sources = await pipeline.read(job, wanted, partial(_read, Reader(job)))
        prepared = await pipeline.prepare(job, wanted, sources, Packing())
    figures.note_savings(None, prepared.savings)
    return await asyncio.to_thread(_result, self, job, prepared)


images, videos = partial(_prepare, "image"), partial(_prepare, "video")


def _is_one_item(given: object) -> bool:
    return "url" in given if isinstance(given, dict) else not isinstance(given, list | tuple)


def _job(self: upstream.Preprocessor, setup: Setup, switches: Switches) -> Job:
    family, configs = setup.family, self.vision_config
    options = {"image": {key: one for key, one in configs["image"].items() if key != "device"}, "video": {}}
    rules = {
        kind: family.rules(kind, configs[kind], switches.fixes)._replace(form=family.form(kind, own, True))
        for kind, own in options.items()
    }
    on_the_card = self.use_image_processor_gpu
    placement = Placement(
        {"image": configs["image"].get("device"), "video": None},
        decodes_jpeg_on_the_card=on_the_card and self.encoder_media_processor_config.image_decode_mode,
        keeps_features_on_the_card=on_the_card,
    )
    cache = setup.cache if "media_cache" in switches else None
    return Job(family, switches, rules, placement, setup.workers, setup.context_length, cache)


def _read(reader: Reader, one: Wanted) -> Source:
    source = reader.read(one)
    if one.kind == "image" and isinstance(one.given, dict) and (claim := one.given.get("content_hash")):
        short_way.check_the_claim(
            one, claim, load(upstream.ImageLoader).snapshot_media(source.content).content_digest
        )
    # A sender that does not say whose item this is may have clients who must stay apart.
    is_known = isinstance(one.given, dict) and TENANT in one.given
    return source if is_known else source._replace(digest=None)


def _result(self: upstream.Preprocessor, job: Job, prepared: pipeline.Prepared) -> BatchFeature:
    """As transformers' processor gives it, with the times that SGLang adds."""
    found = {entry.keys[0]: entry for _, entry in prepared.items}
    entry = joined([part.key for part in prepared.parts], found)
    kind = entry.parts[0].kind
    result = {FEATURES[kind]: entry.feature, **items.data_of(entry.parts)}
    if kind == "video" and job.family.states_times:
        merge = self.model_config.hf_config.vision_config.spatial_merge_size
        result["video_timestamps"] = [
            self._calculate_timestamps(list(one.seconds), 1.0, merge) for one in entry.parts
        ]
    return BatchFeature(result)
