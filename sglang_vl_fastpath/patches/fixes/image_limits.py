"""Resizes an image once to a request's limits, as qwen-vl-utils does. The processor then leaves it alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, resize, to_pil_image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import size_of
from sglang_vl_fastpath.patches.fixes.call import CALL, Call, Options

_CHANNELS = (1, 3, 4)
_MOST_RATIO = 200


def follow(call: Call, loaded: upstream.Loaded) -> None:
    for place, (image, options) in enumerate(zip(loaded.images or (), call.options["image"])):
        loaded.images[place] = _resized(call, image, options)


def note_the_key(site: Site, self: object, content_digest: str, source: object, **kwargs: object) -> str:
    """On SGLang's way for images alone, only this key leads back from a decoded image to its options."""
    key = site.original(self, content_digest, source, **kwargs)
    if (call := CALL.get()) and (limited := call.limited.get(id(source))):
        given, options = limited
        call.limited_keys[key] = site.original(self, content_digest, given, **kwargs), options
    return key


def follow_in(call: Call, entry: Any) -> Any:
    """An image that its limits leave alone gets stock's key, from which its identity is made."""
    if entry.artifact_key not in call.limited_keys:
        return entry
    stocks_key, options = call.limited_keys[entry.artifact_key]
    if (image := _resized(call, entry.media, options)) is entry.media:
        return dataclasses.replace(entry, artifact_key=stocks_key)
    return dataclasses.replace(entry, media=image)


def bounds(options: Mapping[str, Any], usual: tuple[float, float], frames: int = 1) -> tuple[float, float]:
    """The least and the most pixels of one frame. A `size` may count those of several `frames`."""
    size = options.get("size") or {}
    least, most = ((size.get(edge) or 0) / frames for edge in ("shortest_edge", "longest_edge"))
    return options.get("min_pixels") or least or usual[0], options.get("max_pixels") or most or usual[1]


def servers_bounds(processor: Any, config: Mapping[str, Any], frames: int = 1) -> tuple[float, float]:
    return bounds(config, bounds({"size": processor.size}, (1, float("inf")), frames), frames)


def _resized(call: Call, image: object, options: Options) -> object:
    if not options or not isinstance(image, Image.Image | torch.Tensor):
        return image
    if (size := _size(call, *size_of(planes := _channels_first(image)), options=options)) is None:
        return image
    if job.is_stand_in(image):
        return job.stand_in(*size)
    if isinstance(planes, torch.Tensor) and planes.is_cpu:
        planes = to_pil_image(planes)
    whole = planes.convert("RGB") if isinstance(planes, Image.Image) else planes
    return resize(whole, list(size), InterpolationMode.BICUBIC)


def _channels_first(image: Image.Image | torch.Tensor) -> Image.Image | torch.Tensor:
    if isinstance(image, Image.Image) or job.is_stand_in(image) or image.dim() != 3:
        return image
    return image if len(image) in _CHANNELS else image.permute(2, 0, 1)


def _size(call: Call, *sides: int, options: Options) -> tuple[int, int] | None:
    """None if it is the server's own."""
    pixels = call.processor.image_processor
    factor, frames = pixels.patch_size * pixels.merge_size, pixels.temporal_patch_size if call.is_glm else 1
    server = floor, ceiling = servers_bounds(pixels, call.owner.image_config or {}, frames)
    least, most = (min(max(value, floor), ceiling) for value in bounds(options, server, frames))
    asked = smart_resize(*sides, factor, min(least, most), most)
    if asked == (usual := smart_resize(*sides, factor, *server)):
        return None
    # Rounding may have passed the processor's limit on the aspect ratio, or one of the server's bounds.
    size = smart_resize(*(min(side, _MOST_RATIO * min(asked)) for side in asked), factor, *server)
    return None if size == usual else size
