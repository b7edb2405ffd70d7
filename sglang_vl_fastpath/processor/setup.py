"""What a processor gets once SGLang has built it, and the job that it makes of each request."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from sglang_vl_fastpath.common.item_marks import TAKES_BYTES
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import png, prompt, upstream
from sglang_vl_fastpath.processor.cache import lifetime
from sglang_vl_fastpath.processor.cache.visit import Cache
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.family import Family
from sglang_vl_fastpath.processor.glm import Glm41, Glm46
from sglang_vl_fastpath.processor.job import Job, Placement
from sglang_vl_fastpath.processor.qwen import Qwen2, Qwen3, Qwen25
from sglang_vl_fastpath.processor.routes import tenant_of
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.workers import Workers

# By transformers' processor, which writes the prompt
FAMILIES: dict[str, type[Family]] = {
    "Qwen2VLProcessor": Qwen2,
    "Qwen2_5_VLProcessor": Qwen2,
    "Qwen3VLProcessor": Qwen3,
    "Glm4vProcessor": Glm41,
    "Glm46VProcessor": Glm46,
}


def family_for(hf_config: Any, whole: Any) -> Family:
    """The model's type decides the positions, as in stock. A fine-tune may have its relative's processor."""
    kind = FAMILIES[type(whole).__name__]
    return Qwen25(whole) if kind is Qwen2 and hf_config.model_type == "qwen2_5_vl" else kind(whole)


@dataclass(frozen=True)
class Setup:
    family: Family
    workers: Workers
    tokenizer: Any  # our own, since SGLang changes the settings of its one
    context_length: int
    cache: Cache | None = None
    may_send_bytes: bool = False

    def job_for(self, call: Call) -> Job:
        # Under `chat_prefix`, nothing about an item may depend on what else its request has.
        is_named = call.is_short_way and "chat_prefix" not in call.switches
        has_videos = bool(call.media["video"]) and "chat_prefix" not in call.switches
        job = self.job(call.owner, call.switches, is_named, has_videos)
        placement = _on_the_short_way(call.owner, job.placement) if call.is_short_way else job.placement
        return replace(job, placement=placement, tenant=tenant_of(call.request))

    def job(self, owner: upstream.Processor, switches: Switches, is_short_way: bool, has_videos: bool) -> Job:
        if not (self.may_send_bytes and _takes_bytes(switches)):
            switches = switches.without("byte_pixels")
        family, configs = self.family, {"image": owner.image_config, "video": owner.video_config}
        rules = {kind: family.rules(kind, config or {}, switches.fixes) for kind, config in configs.items()}
        if is_short_way:
            rules["image"] = rules["image"]._replace(form=family.form("image", configs["image"] or {}, True))
        placement = _placement(owner, has_videos)
        if is_short_way and owner.mm_preprocess_cache.enabled:  # which keeps nothing on the card
            placement = _on_the_short_way(owner, placement)._replace(keeps_features_on_the_card=False)
        cache = self.cache if "media_cache" in switches else None
        scheme = "named" if is_short_way else "apart" if "chat_prefix" in switches else ""
        return Job(family, switches, rules, placement, self.workers, self.context_length, cache, None, scheme)

    def context_for(self, call: Call) -> prompt.Context:
        owner, start = call.owner, self.tokenizer.bos_token
        has_its_start = owner._tokenizer_auto_adds_specials and start and str(call.prompt).startswith(start)
        adds = getattr(call.request, "embedding_add_special_tokens", None)
        # On its general way stock counts an image's tokens without the server's settings.
        is_counted = not (call.media["video"] or owner.image_config) and _avoids_retokenising()
        return prompt.Context(
            self.family,
            self.tokenizer,
            call.counts,
            call.switches.fixes,
            call.is_short_way,
            stock_keeps_ids=call.is_short_way or (is_counted and self.family.keeps_ids_beside_images),
            adds_special_tokens=not has_its_start if adds is None else adds,
        )

    def close(self) -> None:
        self.workers.close()
        if self.cache:
            lifetime.close(self.cache)


def build(owner: upstream.Processor, switches: Switches) -> Setup:
    family, executor = family_for(owner.hf_config, owner._processor), owner.mm_processor_executor
    placement = _placement(owner, has_videos=False)
    workers = Workers(
        owner.io_executor,
        owner.mm_io_worker_num,
        executor and (lambda work: executor.run(lambda processor: work())),
        owner.mm_processor_worker_num,
        device if str(device := placement.devices["image"]).startswith("cuda") else None,
    )
    as_bytes = "byte_pixels" in switches and _has_known_receivers(switches.patches["byte_pixels"])
    if "pixels" in switches and any(map(placement.is_cpu, placement.devices)):
        # Only the variant that will run, and only if one will: numba stays in memory once it is loaded.
        size = 1 if as_bytes else (placement.dtype or torch.float32).itemsize
        CPU_KERNEL.build(size, owner._processor.image_processor.patch_size)
    try_the_png_decoder(switches)
    tokenizer = getattr(owner, "_image_prompt_tokenizer", None) or copy.deepcopy(owner._tokenizer)
    tokenizer.encode("")  # its first call may change its settings, and threads share it
    return Setup(family, workers, tokenizer, context_length(owner.hf_config), None, as_bytes)


def try_the_png_decoder(switches: Switches) -> None:
    if "png_decoder" in switches and (reason := png.why_unusable()):
        switches.patches["png_decoder"].stand_by(reason)


def context_length(hf_config: Any) -> int:
    text = hf_config.get_text_config()
    stretch = (getattr(text, "rope_parameters", None) or {}).get("factor") or 1
    return load(upstream.Context).get_model().context_length or int(text.max_position_embeddings * stretch)


def _placement(owner: upstream.Processor, has_videos: bool) -> Placement:
    device = (
        None if owner.disable_fast_image_processor else owner._fast_image_processor_device(owner._processor)
    )
    for_videos = owner.video_preprocessing_device or device
    home = upstream.home_of(owner._temporary_fast_processor_cuda_pool)
    opens_pools = str(for_videos).startswith("cuda") and not owner.keep_mm_features_on_device
    return Placement(
        # Beside a video, stock prepares the images where it prepares that.
        devices={"image": for_videos if has_videos else device, "video": for_videos},
        decodes_jpeg_on_the_card=owner.gpu_image_decode,
        decodes_video_on_the_card=getattr(owner, "gpu_video_decode", True)
        and owner.video_preprocessing_device != "cpu",
        keeps_features_on_the_card=owner.keep_mm_features_on_device,
        retries_on_the_cpu=getattr(owner, "retry_on_cpu_after_gpu_oom", False),
        dtype=getattr(owner, "_pixel_values_dtype", None),
        pool=owner._temporary_fast_processor_cuda_pool,
        has_a_pool_per_call=opens_pools and not hasattr(home, "_fast_processor_cuda_pools"),
        download=getattr(home, "copy_to_host", torch.Tensor.cpu),
    )


def _on_the_short_way(owner: Any, placement: Placement) -> Placement:
    """From 1.0 on, SGLang bounds there what a request's images take of the card."""
    if not hasattr(owner, "_run_image_processor_chunked"):
        return placement

    def room() -> float:
        owner._feature_transport.get_cuda_ipc_pool()  # which has no size before its first use
        return owner._feature_transport.device_feature_budget_bytes()

    return placement._replace(resizes_large_images_on_the_cpu=True, room_on_the_card=room)


def _avoids_retokenising() -> bool:
    flag = getattr(load(upstream.Environment).envs, "SGLANG_MM_AVOID_RETOKENIZE", None)
    return flag is not None and flag.get()


def _has_known_receivers(patch: AppliedPatch) -> bool:
    context = load(upstream.Context)
    has_others = context.get_parallel().nnodes > 1 or context.get_exec().moe.elastic_ep_backend is not None
    if has_others and not patch.is_named:
        patch.stand_by("other nodes may lack it. If every node has it, add +byte_pixels to the setting")
    return not has_others or patch.is_named


def _takes_bytes(switches: Switches) -> bool:
    """Whether the schedulers are known to read bytes, which they say only after this process has started."""
    patch = switches.patches.get("byte_pixels")
    if patch is None:
        return False
    if doubt := "it needs this family's pixels patch" if "pixels" not in switches else _doubt(patch):
        patch.stand_by(doubt)
    return not doubt


def _doubt(patch: AppliedPatch) -> str | None:
    if load(upstream.Roles).publish_role() == "test":  # SGLang's name for a process that plays every part
        return None if patch.sibling("embedding") else "this process could not read bytes"
    they_take_bytes = children.notes().get(TAKES_BYTES)
    if they_take_bytes is None and not patch.is_named:
        return "this process did not start the schedulers. If all have it, add +byte_pixels to the setting"
    return "a scheduler lacks it. See that one's log for the reason" if they_take_bytes is False else None
