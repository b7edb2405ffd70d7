"""Gives an `--encoder-only` server our pipeline. Such a server prepares media without SGLang's processor."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoProcessor, BatchFeature, ProcessorMixin

from sglang_vl_fastpath.common import describing
from sglang_vl_fastpath.common.families import QWEN
from sglang_vl_fastpath.common.media import KINDS, Kind
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import metrics, pipeline, setup
from sglang_vl_fastpath.processor.cache import folders, lifetime
from sglang_vl_fastpath.processor.context import IdentityScheme, Placement, ProcessorState, RequestContext
from sglang_vl_fastpath.processor.hooks import switching, upstream
from sglang_vl_fastpath.processor.hooks.encoder_requests import TENANT
from sglang_vl_fastpath.processor.image import png
from sglang_vl_fastpath.processor.inputs import loading
from sglang_vl_fastpath.processor.inputs.requests import media_requests
from sglang_vl_fastpath.processor.models import registry
from sglang_vl_fastpath.processor.models.qwen import Qwen25
from sglang_vl_fastpath.processor.models.sizing import USUAL_FPS
from sglang_vl_fastpath.processor.output import finish, items
from sglang_vl_fastpath.processor.patchify import FEATURE_NAMES
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.types import LoadedMedia, MediaRequest
from sglang_vl_fastpath.processor.validation import diagnosis
from sglang_vl_fastpath.processor.video import frames
from sglang_vl_fastpath.processor.workers.pools import Workers

_FOR_A_SCHEDULER = (
    "byte_pixels",
    "early_hash",
    "media",
    "chat_prefix",
)  # here features go straight to the tower
_NUM_LOADERS = 4


def init_preprocessor(site: Site, self: Any, *args: object, **kwargs: object) -> None:
    """Builds SGLang's preprocessor, and gives it our state if its model is a Qwen that we know."""
    site.original(self, *args, **kwargs)
    folders.sweep()
    # SGLang has no encoder server for our GLM families.
    if (
        self._model_preprocessor
        or describing.processor_family(self.model_config.hf_config.architectures) is not QWEN
    ):
        return
    # Our patches are applied when the HTTP process's modules are imported, which an encoder would not do.
    upstream.load(upstream.Choice)
    upstream.load(upstream.Manager)
    try:
        self.fastpath_hf_processor = _load_hf_processor(self)
    except (OSError, ValueError) as error:
        site.patch.disable(f"transformers cannot load the model's processor ({error})", fatal=True)
        return
    processor_patch = site.patch.sibling("qwen_processor")
    if processor_patch and registry.is_known(self.fastpath_hf_processor):
        self.fastpath = _build_state(self, self.fastpath_hf_processor, switching.switches_of(processor_patch))


def _load_hf_processor(preprocessor: upstream.Preprocessor) -> ProcessorMixin:
    """Returns transformers' processor, with the image and video processors that SGLang has loaded."""
    context: Any = upstream.load(upstream.Context)
    model = context.get_model()
    hf_processor = AutoProcessor.from_pretrained(
        context.get_serving().tokenizer_path or model.model_path,
        trust_remote_code=model.trust_remote_code,
        revision=model.revision,
    )
    hf_processor.image_processor = preprocessor.image_processor
    hf_processor.video_processor = preprocessor.video_processor
    return hf_processor


def _build_state(
    preprocessor: upstream.Preprocessor, hf_processor: ProcessorMixin, switches: Switches
) -> ProcessorState:
    hf_config = preprocessor.model_config.hf_config
    family = registry.family_for(hf_config, hf_processor)
    if isinstance(family, Qwen25):  # here stock assumes the rate that it was asked for
        family.stocks_fps = preprocessor.vision_config["video"].get("fps") or USUAL_FPS
    if "pixels" in switches:
        CPU_KERNEL.build(torch.float32.itemsize, hf_processor.image_processor.patch_size)
    png.try_decoder(switches)

    cache = None
    cache_patch = switches.patches.get("media_cache")
    if cache_patch and preprocessor.use_image_processor_gpu:
        cache_patch.disable(
            "SGLANG_ENCODER_IMAGE_PROCESSOR_USE_GPU keeps the features on the card", fatal=False
        )
    elif cache_patch:
        parallel: Any = upstream.load(upstream.Context).get_parallel()
        cache = lifetime.open_cache(cache_patch, shares=parallel.tp_size * parallel.dp_size)
    workers = Workers(
        preprocessor.io_executor,
        _NUM_LOADERS,
        run_in_sglangs_workers=lambda work: asyncio.wrap_future(preprocessor.preproc_executor.submit(work)),
    )
    return ProcessorState(family, workers, hf_processor.tokenizer, setup.context_length(hf_config), cache)


async def _process_items(
    kind: Kind, site: Site, self: upstream.Preprocessor, mm_items: object, *args: object
) -> object:
    """Returns what transformers' processor gives for these images or videos."""
    state = getattr(self, "fastpath", None)
    processor_patch = site.patch.sibling("qwen_processor")
    if not (
        state
        and processor_patch
        and isinstance(mm_items, list)
        and mm_items
        and all(map(_is_one_item, mm_items))
    ):
        return await site.original(self, mm_items, *args)
    ctx = _context(
        self, state, switching.switches_of(processor_patch).without(*_FOR_A_SCHEDULER), kind, mm_items
    )
    requests = media_requests(ctx, kind)
    if not frames.are_covered(ctx, requests):
        return await site.original(self, mm_items, *args)
    ctx.switches.count_fast("checks")
    with diagnosis.naming_bad_media(ctx):
        # The language server's prompt has one placeholder for each file, and so no room for further pages.
        prepared = await pipeline.prepare(
            ctx, requests, partial(_load, loading.Loader(ctx)), splits_pages=False
        )
    metrics.count_savings(prepared.saved_seconds)
    return await asyncio.to_thread(_as_batch_feature, self, ctx, kind, prepared)


process_images = partial(_process_items, "image")
process_videos = partial(_process_items, "video")


def _is_one_item(sent: object) -> bool:
    return "url" in sent if isinstance(sent, dict) else not isinstance(sent, list | tuple)


def _context(
    preprocessor: upstream.Preprocessor,
    state: ProcessorState,
    switches: Switches,
    kind: Kind,
    sent: list[object],
) -> RequestContext:
    family = state.family
    settings = preprocessor.vision_config
    # SGLang calls the image and video processors directly here, and gives only the first its settings.
    kwargs = {
        "image": {name: value for name, value in settings["image"].items() if name != "device"},
        "video": {},
    }
    configs = {}
    for each in KINDS:
        config = family.server_config(each, settings[each], switches.fixes)
        configs[each] = config._replace(processor_config=family.direct_processor_config(each, kwargs[each]))
    uses_gpu = preprocessor.use_image_processor_gpu
    placement = Placement(
        resize_devices={"image": settings["image"].get("device"), "video": None},
        gpu_image_decode=uses_gpu and preprocessor.encoder_media_processor_config.image_decode_mode,
        keeps_features_on_gpu=uses_gpu,
    )
    return RequestContext(
        state,
        switches,
        configs,
        placement,
        IdentityScheme.NONE,
        setup.ABSENT,
        setup.ABSENT,
        media={kind: sent},
    )


def _load(loader: loading.Loader, request: MediaRequest) -> LoadedMedia:
    media = loader.load(request)
    sent = request.sent if isinstance(request.sent, dict) else {}
    if request.kind == "image" and sent.get("content_hash"):
        digest = upstream.load(upstream.ImageLoader).snapshot_media(media.content).content_digest
        loading.check_content_hash(request, sent["content_hash"], digest)
    # A sender that does not say whose item this is may have clients who must stay apart, so it is not cached.
    return media if TENANT in sent else replace(media, digest=None)


def _as_batch_feature(
    preprocessor: upstream.Preprocessor, ctx: RequestContext, kind: Kind, prepared: pipeline.PreparedMedia
) -> BatchFeature:
    """Returns the items as transformers' processor gives them, with the times that SGLang adds."""
    found = {item.keys[0]: item for [item] in prepared.items.values()}
    joined = finish.join([metadata.key for metadata in prepared.metadata], found)
    result = {FEATURE_NAMES[kind]: joined.feature, **items.model_specific_data(joined)}
    if kind == "video" and ctx.family.states_times:
        merge_size = preprocessor.model_config.hf_config.vision_config.spatial_merge_size
        result["video_timestamps"] = [
            preprocessor._calculate_timestamps(list(video.timestamps), 1.0, merge_size)
            for video in joined.contents
        ]
    return BatchFeature(result)
