"""Builds a processor's state and each request's context from the settings of SGLang's processor."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from sglang_vl_fastpath.common.media import KINDS, Kind
from sglang_vl_fastpath.ops import resize
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL
from sglang_vl_fastpath.processor.context import IdentityScheme, Placement, ProcessorState, RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.image import png
from sglang_vl_fastpath.processor.inputs.fields import has_salt_that_sglang_lacks, items_in, tenant_of
from sglang_vl_fastpath.processor.models.base import ModelFamily, ServerConfig
from sglang_vl_fastpath.processor.models.registry import family_for
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.workers.pools import Workers

ABSENT = cast(Any, None)  # for a field of a context that none of its steps reads


def build_state(sglang_processor: upstream.Processor, switches: Switches) -> ProcessorState:
    """Returns the state without a cache, and builds the kernels, so that no request waits for that."""
    family = family_for(sglang_processor.hf_config, sglang_processor._processor)
    placement = _placement(sglang_processor, has_videos=False)
    # numba stays in memory once it is loaded, so a kernel is built only if it will run.
    if "pixels" in switches and any(map(placement.resizes_on_cpu, KINDS)):
        value_bytes = 1 if "byte_pixels" in switches else (placement.dtype or torch.float32).itemsize
        CPU_KERNEL.build(value_bytes, family.hf_processor.image_processor.patch_size)
    if "video_stream" in switches and placement.resizes_on_cpu("video"):
        resize.build()
    png.try_decoder(switches)

    executor = sglang_processor.mm_processor_executor
    device = str(placement.resize_devices["image"])
    workers = Workers(
        loaders=sglang_processor.io_executor,
        num_loaders=sglang_processor.mm_io_worker_num,
        run_in_sglangs_workers=executor and (lambda work: executor.run(lambda processor: work())),
        num_sglangs_workers=sglang_processor.mm_processor_worker_num,
        gpu=device if device.startswith("cuda") else None,
    )

    tokenizer = getattr(sglang_processor, "_image_prompt_tokenizer", None)
    tokenizer = tokenizer or copy.deepcopy(sglang_processor._tokenizer)
    tokenizer.encode("")  # its first call may change its settings, which must happen before threads share it
    return ProcessorState(family, workers, tokenizer, context_length(sglang_processor.hf_config))


def context_length(hf_config: upstream.HfConfig) -> int:
    """Returns the most tokens that the server takes in a request."""
    if configured := upstream.load(upstream.Context).get_model().context_length:
        return configured
    text_config = hf_config.get_text_config()
    rope_factor = (getattr(text_config, "rope_parameters", None) or {}).get("factor") or 1
    return int(text_config.max_position_embeddings * rope_factor)


def request_context(
    state: ProcessorState,
    sglang_processor: upstream.Processor,
    switches: Switches,
    prompt: str | list[int],
    image_data: object,
    request: upstream.Request,
) -> RequestContext:
    media: dict[Kind, list[object]] = {"image": items_in(image_data), "video": items_in(request.video_data)}
    if getattr(request, "mm_hashes", None) and not upstream.hashes_all_inputs():
        # SGLang 0.5 gives a client's hashes to the items in stock's order, in place of their own hashes.
        switches = switches.without("chat_prefix", "embedding_cache", "early_hash", "early_prefill")
    is_artifact_path = _has_artifact_path(sglang_processor) and not (request.video_data or request.audio_data)

    if "chat_prefix" in switches:  # nothing about an item may then depend on what else its request has
        scheme = IdentityScheme.PER_ITEM
        placement = _placement(sglang_processor, has_videos=False)
    else:
        scheme = IdentityScheme.ARTIFACT if is_artifact_path else IdentityScheme.STOCK
        placement = _placement(sglang_processor, has_videos=bool(media["video"]))
    if is_artifact_path:
        placement = _with_artifact_limits(sglang_processor, placement, scheme)
    configs = _server_configs(state.family, sglang_processor, switches, scheme)
    return RequestContext(
        state,
        switches,
        configs,
        placement,
        scheme,
        sglang_processor,
        request,
        media,
        prompt=prompt,
        is_artifact_path=is_artifact_path,
        tenant=tenant_of(request),
        hashes_tenant=has_salt_that_sglang_lacks(request),
    )


def artifact_context(
    state: ProcessorState, sglang_processor: upstream.Processor, switches: Switches
) -> RequestContext:
    """Returns the context for images that SGLang's own cache lacks. They belong to no one request."""
    scheme = IdentityScheme.ARTIFACT
    placement = _with_artifact_limits(
        sglang_processor, _placement(sglang_processor, has_videos=False), scheme
    )
    configs = _server_configs(state.family, sglang_processor, switches, scheme)
    return RequestContext(state, switches, configs, placement, scheme, sglang_processor, ABSENT, media={})


def _has_artifact_path(sglang_processor: upstream.Processor) -> bool:
    if not hasattr(sglang_processor, "artifact_modality"):
        return False
    return sglang_processor.uses_media_artifacts_without_cache or sglang_processor.mm_preprocess_cache.enabled


def _server_configs(
    family: ModelFamily, sglang_processor: upstream.Processor, switches: Switches, scheme: IdentityScheme
) -> dict[Kind, ServerConfig]:
    image_settings = sglang_processor.image_config or {}
    image = family.server_config("image", image_settings, switches.fixes)
    if scheme is IdentityScheme.ARTIFACT:
        image = image._replace(processor_config=family.direct_processor_config("image", image_settings))
    video = family.server_config("video", sglang_processor.video_config or {}, switches.fixes)
    return {"image": image, "video": video}


def _placement(sglang_processor: upstream.Processor, has_videos: bool) -> Placement:
    image_device = None
    if not sglang_processor.disable_fast_image_processor:
        image_device = sglang_processor._fast_image_processor_device(sglang_processor._processor)
    video_device = sglang_processor.video_preprocessing_device or image_device
    if has_videos:  # stock resizes a request's images where it resizes its videos
        image_device = video_device

    memory_pool = sglang_processor._temporary_fast_processor_cuda_pool
    pools_module = upstream.module_of(memory_pool)
    opens_pools = str(video_device).startswith("cuda") and not sglang_processor.keep_mm_features_on_device
    may_decode_on_gpu = getattr(sglang_processor, "gpu_video_decode", True)
    return Placement(
        resize_devices={"image": image_device, "video": video_device},
        gpu_image_decode=sglang_processor.gpu_image_decode,
        gpu_video_decode=may_decode_on_gpu and sglang_processor.video_preprocessing_device != "cpu",
        keeps_features_on_gpu=sglang_processor.keep_mm_features_on_device,
        retries_on_cpu=getattr(sglang_processor, "retry_on_cpu_after_gpu_oom", False),
        dtype=getattr(sglang_processor, "_pixel_values_dtype", None),
        memory_pool=memory_pool,
        has_pool_per_call=opens_pools and not hasattr(pools_module, "_fast_processor_cuda_pools"),
        download=getattr(pools_module, "copy_to_host", torch.Tensor.cpu),
    )


def _with_artifact_limits(
    sglang_processor: upstream.Processor, placement: Placement, scheme: IdentityScheme
) -> Placement:
    """Returns the placement with the bounds that SGLang's artifact path puts on the GPU's memory."""
    if scheme is IdentityScheme.ARTIFACT and sglang_processor.mm_preprocess_cache.enabled:
        placement = replace(placement, keeps_features_on_gpu=False)
    if hasattr(sglang_processor, "_run_image_processor_chunked"):  # from 1.0 on
        budget = partial(_pool_bytes, sglang_processor)
        placement = replace(placement, resizes_large_images_on_cpu=True, gpu_feature_budget=budget)
    return placement


def _pool_bytes(sglang_processor: Any) -> float:
    transport = sglang_processor._feature_transport
    transport.get_cuda_ipc_pool()  # the pool has no size before its first use
    return transport.device_feature_budget_bytes()
