"""Resizes an image once to a request's limits, as qwen-vl-utils does. The processor then leaves it alone."""

import dataclasses
import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, resize, to_pil_image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import size_of
from sglang_vl_fastpath.patches.fixes.call import CALL, Call, Options

_CHANNELS = (1, 3, 4)
_MOST_RATIO = 200


def follow(call: Call, loaded: upstream.Loaded) -> None:
    if any(call.options["image"]) and loaded.images:
        loaded.images[:] = _resized(call, loaded.images, call.options["image"])


def note_the_key(site: Site, self: object, content_digest: str, source: object, **kwargs: object) -> str:
    """On SGLang's way for images alone, only this key leads back from a decoded image to its options."""
    key = site.original(self, content_digest, source, **kwargs)
    if (call := CALL.get()) and (limited := call.limited.get(id(source))):
        given, options = limited
        call.limited_keys[key] = site.original(self, content_digest, given, **kwargs), options
    return key


def follow_in(call: Call, entries: list[Any]) -> list[Any]:
    """An image that its limits leave alone gets stock's key, from which its identity is made."""
    known: list[tuple[str, Options]] = [
        call.limited_keys.get(entry.artifact_key, (entry.artifact_key, {})) for entry in entries
    ]
    images = _resized(call, [entry.media for entry in entries], [options for _, options in known])
    return [
        dataclasses.replace(entry, **{"artifact_key": key} if image is entry.media else {"media": image})
        for entry, (key, _), image in zip(entries, known, images)
    ]


def bounds(options: Mapping[str, Any], usual: tuple[float, float], frames: int = 1) -> tuple[float, float]:
    """The least and the most pixels of one frame. A `size` may count those of several `frames`."""
    size = options.get("size") or {}
    least, most = ((size.get(edge) or 0) / frames for edge in ("shortest_edge", "longest_edge"))
    return options.get("min_pixels") or least or usual[0], options.get("max_pixels") or most or usual[1]


def servers_bounds(processor: Any, config: Mapping[str, Any], frames: int = 1) -> tuple[float, float]:
    return bounds(config, bounds({"size": processor.size}, (1, float("inf")), frames), frames)


def _resized(call: Call, images: list[Any], options: list[Options]) -> list[Any]:
    """All sizes are worked out first, since enlarging many tiny images could take all the memory."""
    sizes = [
        _size(call, *size_of(_channels_first(image)), options=own) if own and _is_to_be_made(image) else None
        for image, own in zip_longest(images, options[: len(images)])
    ]
    _check_growth(call, [(size_of(_channels_first(one)), size) for one, size in zip(images, sizes) if size])
    return [_to_size(_channels_first(image), size) if size else image for image, size in zip(images, sizes)]


def _check_growth(call: Call, changes: list[tuple[tuple[int, ...], tuple[int, int]]]) -> None:
    pixels = call.processor.image_processor
    enlarged = sum(math.prod(new) for old, new in changes if math.prod(new) > math.prod(old))
    tokens = enlarged // (pixels.patch_size * pixels.merge_size) ** 2
    if tokens and tokens > (most := _context(call)):
        raise ValueError(f"min_pixels would enlarge the images to {tokens} tokens; the context holds {most}.")


def _context(call: Call) -> int:
    text = call.owner.hf_config.get_text_config()
    stretch = (getattr(text, "rope_parameters", None) or {}).get("factor") or 1
    context: Any = load(upstream.Context)
    return context.get_model().context_length or int(text.max_position_embeddings * stretch)


def _is_to_be_made(image: object) -> bool:
    return isinstance(image, Image.Image | torch.Tensor) and not job.is_stand_in(image)


def _to_size(planes: Image.Image | torch.Tensor, size: tuple[int, int]) -> Image.Image | torch.Tensor:
    if isinstance(planes, torch.Tensor) and planes.is_cpu:
        planes = to_pil_image(planes)
    whole = planes.convert("RGB") if isinstance(planes, Image.Image) else planes
    return resize(whole, list(size), InterpolationMode.BICUBIC)


def _channels_first(image: Image.Image | torch.Tensor) -> Image.Image | torch.Tensor:
    if isinstance(image, Image.Image) or image.dim() != 3:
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
