"""A request's own limits on its media, which stock ignores in silence. They can only lower the server's."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, resize, to_pil_image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import is_reader, size_of
from sglang_vl_fastpath.patches.families import GLM, family_of
from sglang_vl_fastpath.patches.fixes.call import CALL, Call

_KEYS = {"image": ("max_pixels",), "video": ("fps", "max_frames", "max_pixels")}
_FIELDS = {"image": "images_config", "video": "video_config"}
_QWEN_LIMITS = {"fps": 2.0, "max_frames": 768, "max_pixels": 768 * 28 * 28}  # unless the server sets others
_QWEN_MIN_PIXELS = 128 * 28 * 28
_GLM_PIXELS_A_TOKEN = 28 * 28
_GLM_CAP = "max_tokens_per_frame"


def gather(call: Call, request: upstream.Request | None) -> None:
    """Write each item's options into the item, where caches and GLM's own code see them."""
    is_glm = family_of(call.processor) is GLM
    for kind, some in call.media.items():
        for_all, call.options[kind] = _for_all(request, kind), []
        for place, given in enumerate(some):
            shared = {key: _of_one(value, place, len(some)) for key, value in for_all.items()}
            own = _picked(_own(given), kind)
            options = {} if call.owner._is_preprocessed_input(given) else shared | own
            known = own.keys() - {"max_pixels"} if is_glm else set()  # stock follows these
            if options.keys() - known and call.patch.corrects("request_options"):
                _check(options)
                cap = _glm_cap(call, given, options) if is_glm and kind == "video" else {}
                some[place] = _with_options(given, kind, options | cap)
            else:
                options = {}
            call.options[kind].append(options)
    if any(call.options["image"]) and call.goes_image_by_image:
        _leave_the_short_way(call)


def _leave_the_short_way(call: Call) -> None:
    """That way has no step at which to resize. It reads the prompt more freely, which we keep."""
    tokens = call.owner.mm_tokens
    if isinstance(call.prompt, str):
        text, count = tokens.image_token_regex.subn(tokens.image_token, call.prompt)
        call.prompt = text if count == len(call.media["image"]) else call.prompt
    call.take_the_general_way()


def cap_glm_frames(site: Site, frames: torch.Tensor, max_tokens_per_frame: int) -> object:
    """GLM's code rounds a frame's sides under any cap, so one that does not bind must not reach it."""
    is_ours = (call := CALL.get()) is not None and max_tokens_per_frame in call.frame_caps
    if is_ours and frames.shape[1] * frames.shape[2] <= max_tokens_per_frame * _GLM_PIXELS_A_TOKEN:
        return frames
    return site.original(frames, max_tokens_per_frame)


def pass_to_each_prompt(site: Site, self: upstream.Request, i: int) -> object:
    """Stock loses these when it splits a batch, or a request for several samples."""
    one = site.original(self, i)
    for name in _FIELDS.values():
        if getattr(one, name, None) is None and getattr(self, name, None):
            setattr(one, name, getattr(self, name))
    return one


def pass_to_an_encoder(site: Site, self: object, request_obj: upstream.Request) -> object:
    """An encoder server gets only each item's own options."""
    entries = site.original(self, request_obj)
    for kind in () if site.patch.idle else _KEYS:
        some = [entry for entry in entries if entry["modality"].name.lower() == kind]
        for place, entry in enumerate(some):
            for key, value in _for_all(request_obj, kind).items():
                entry.setdefault(key, _of_one(value, place, len(some)))
    return entries


def lowered(config: Mapping[str, Any], options: Mapping[str, Any], video: object) -> Mapping[str, Any]:
    """Qwen's settings for one video."""
    if not options or not is_reader(video):
        return config
    limits = {key: min(value, config.get(key, _QWEN_LIMITS[key])) for key, value in options.items()}
    if "max_pixels" in limits:
        limits["min_pixels"] = min(limits["max_pixels"], config.get("min_pixels", _QWEN_MIN_PIXELS))
    if "nframes" in config:  # which stock does not take together with a rate
        by_rate = max(len(video) / video.avg_fps * options["fps"], 2) if "fps" in options else math.inf
        limits["nframes"] = int(min(config["nframes"], by_rate, options.get("max_frames", math.inf))) // 2 * 2
        limits.pop("fps", None)
    return {**config, **limits}


def shrink_images(call: Call, loaded: upstream.Loaded) -> None:
    """As qwen-vl-utils does. The processor leaves the result as it is, unless it is below its own minimum."""
    pixels = call.processor.image_processor
    factor = pixels.patch_size * pixels.merge_size
    for place, (image, options) in enumerate(zip(loaded.images or (), call.options["image"])):
        if options and isinstance(image, Image.Image | torch.Tensor):
            height, width = size_of(image)
            size = smart_resize(height, width, factor, 1, options["max_pixels"])
            if size == smart_resize(height, width, factor, 1, sys.maxsize):
                continue
            is_known = job.is_stand_in(image)
            loaded.images[place] = (
                job.stand_in(*size) if is_known else resize(image, size, InterpolationMode.BICUBIC)
            )


def _for_all(request: upstream.Request | None, kind: str) -> dict[str, Any]:
    general = _mapping(getattr(request, "mm_processor_kwargs", None))
    sources = (general, general.get(f"{kind}s_kwargs"), getattr(request, _FIELDS[kind], None))
    return {key: value for source in sources for key, value in _picked(_mapping(source), kind).items()}


def _own(given: object) -> Mapping[str, Any]:
    if isinstance(given, dict):
        return {**_mapping(given.get("preprocess_kwargs")), **given}
    return _mapping(getattr(given, "preprocess_kwargs", None))


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _picked(source: Mapping[str, Any], kind: str) -> dict[str, Any]:
    return {key: source[key] for key in _KEYS[kind] if source.get(key) is not None}


def _check(options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        least = 2 if key == "max_frames" else 0 if key == "fps" else 1
        if type(value) not in (int, float) or not (0 < value < 1 << 62 and value >= least):
            raise ValueError(
                f"{key} must be a positive number{', from 2 on' * (least == 2)}, and not {value!r:.40}."
            )


def _of_one(value: object, place: int, count: int) -> object:
    """qwen-vl-utils gives `fps` as a list, with one value for each video."""
    return value[place] if isinstance(value, list) and len(value) == count else value


def _glm_cap(call: Call, given: object, options: Mapping[str, Any]) -> dict[str, int]:
    """GLM's processor lowers its limits itself, and counts a frame's size in tokens."""
    if "max_pixels" not in options:
        return {}
    cap = max(int(options["max_pixels"]) // _GLM_PIXELS_A_TOKEN, 1)
    own = _own(given).get(_GLM_CAP)
    if own is None and call.owner.video_config.get(_GLM_CAP) is None:
        call.frame_caps.add(cap)
    return {} if isinstance(own, int | float) and own <= cap else {_GLM_CAP: cap}


def _with_options(given: Any, kind: str, options: Mapping[str, Any]) -> object:
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        return dataclasses.replace(given, preprocess_kwargs={**_own(given), **options})
    if isinstance(given, torch.Tensor | np.ndarray) and kind == "image":
        given = to_pil_image(given)  # which SGLang's loader takes
    own = {key: value for key, value in _own(given).items() if key not in ("url", "preprocess_kwargs")}
    url = given.get("url") if isinstance(given, dict) else given
    return getattr(load(upstream.MediaTypes), f"{kind.title()}Data")(
        url, preprocess_kwargs=own | dict(options)
    )
