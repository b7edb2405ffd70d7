"""Gives an encoder server's preprocessor what the checks, the fixes and the cache need."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from transformers import AutoProcessor

from sglang_vl_fastpath.media.cache.folders import sweep
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import describing, upstream
from sglang_vl_fastpath.patches.families import QWEN, family_of
from sglang_vl_fastpath.patches.fixes.call import CALL
from sglang_vl_fastpath.patches.frontend.cache.lifetime import give_a_cache

_OWNER = "fastpath_owner"  # on a preprocessor


class Owner:
    """Answers what those stages ask of SGLang's processor, which an encoder server does not have."""

    precompute_hash_before_cpu_transfer = smart_rgb_conversion = False

    def __init__(self, preprocessor: upstream.Preprocessor) -> None:
        context: Any = load(upstream.Context)
        settings, self.hf_config = context.get_model(), preprocessor.model_config.hf_config
        self._processor = AutoProcessor.from_pretrained(
            context.get_serving().tokenizer_path or settings.model_path,
            trust_remote_code=settings.trust_remote_code,
            revision=settings.revision,
        )
        self._processor.image_processor = preprocessor.image_processor
        self._processor.video_processor = preprocessor.video_processor
        self.image_config, self.video_config = (preprocessor.vision_config[k] for k in ("image", "video"))
        self.io_executor, self._load_single_item = preprocessor.io_executor, preprocessor._load_single_item

    def _is_preprocessed_input(self, data: object) -> bool:
        return isinstance(data, dict) and "url" not in data


def owner_of(preprocessor: object) -> Any:
    return getattr(preprocessor, _OWNER, None)


def built(site: Site, self: upstream.Preprocessor, *args: object, **kwargs: object) -> None:
    site.original(self, *args, **kwargs)
    sweep()
    hf_config = self.model_config.hf_config
    # SGLang has no encoder server for our GLM families.
    if self._model_preprocessor or describing.processor_family(hf_config.architectures) is not QWEN:
        return
    load(upstream.Stopping)  # the stages arrive with the HTTP process's modules
    try:
        setattr(self, _OWNER, owner := Owner(self))
    except (OSError, ValueError) as error:
        return site.patch.warn(f"transformers cannot load the model's processor ({error})")
    for executor in (self.io_executor, self.preproc_executor):
        _pass_the_call(executor)
    if family_of(owner._processor) and (cache := site.patch.sibling("media_cache")):
        if self.use_image_processor_gpu:
            return cache.stand_by("SGLANG_ENCODER_IMAGE_PROCESSOR_USE_GPU keeps the features on the card")
        parallel: Any = load(upstream.Context).get_parallel()
        give_a_cache(
            cache, owner_of(self), parallel.tp_size * parallel.dp_size
        )  # each rank prepares for itself


def _pass_the_call(executor: Executor) -> None:
    """And nothing else of the context, which stock's threads do not see here."""
    submit = executor.submit

    def start(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        call = CALL.get()

        def run() -> object:
            with CALL.holding(call):
                return function(*args, **kwargs)

        return submit(run)

    vars(executor)["submit"] = start
