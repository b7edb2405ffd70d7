"""Adapters for transformers' image and video processors: resize as they do, then one pass to patches."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from PIL import Image

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.pillow import pixels_of
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL, allocate, patchify
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend.grid_limit import check_total

_NORMALIZATION = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_CHUNK_BYTES = 8 << 20
_EVERY_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(1, 3, 1, 1)


class _Item(NamedTuple):
    shape: tuple[int, ...]  # (3, height, width), after the frame count for a video
    read: Callable[[int, int], torch.Tensor]  # frames start to stop, as (count, 3 or 4, height, width)


def images(site: Site, self: upstream.PixelProcessor, images: object, *args: object, **options: Any) -> Any:
    on_cpu = torch.device(options.get("device") or "cpu").type == "cpu"
    plain = on_cpu and not args and options.get("input_data_format") is None
    items = (
        [_image_item(self, one, options) for one in images]
        if plain and isinstance(images, list | tuple)
        else []
    )
    result = _to_features(site, self, items, options, ("pixel_values", "image_grid_thw"))
    return site.original(self, images, *args, **options) if result is None else result


def videos(
    site: Site, self: upstream.PixelProcessor, videos: Sequence[object], *args: object, **options: Any
) -> Any:
    items = [] if args else [_video_item(video) for video in videos]
    result = _to_features(site, self, items, options, ("pixel_values_videos", "video_grid_thw"))
    return site.original(self, videos, *args, **options) if result is None else result


def resized_shape(
    processor: upstream.PixelProcessor, shape: Sequence[int], options: Mapping[str, Any]
) -> tuple[int, int]:
    """Ask the processor's own size rule, by resizing an empty batch."""
    *_, height, width = processor.resize(
        torch.empty((0, *shape), dtype=torch.uint8),
        size=options["size"],
        resample=options["resample"],
        factor=options["patch_size"] * options["merge_size"],
        temporal_factor=options["temporal_patch_size"],
        cap_pixels_per_frame=options.get("cap_pixels_per_frame"),
    ).shape
    return height, width


def resize_to(
    processor: upstream.PixelProcessor, frames: torch.Tensor, size: tuple[int, int], resample: object
) -> torch.Tensor:
    from transformers.image_processing_backends import TorchvisionBackend
    from transformers.image_utils import SizeDict

    return TorchvisionBackend.resize(processor, frames, SizeDict(height=size[0], width=size[1]), resample)


def _is_rgb(value: object, dims: int) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor) or not value.is_cpu or value.dtype != torch.uint8:
        return False
    return value.dim() == dims and value.shape[-3] == 3 and value.numel() > 0


def _image_item(
    processor: upstream.PixelProcessor, image: object, options: Mapping[str, Any]
) -> _Item | None:
    if _is_rgb(image, 3):
        return _Item(tuple(image.shape), lambda start, stop: image[None])
    if (
        isinstance(image, Image.Image)
        and min(image.size)
        and (image.mode == "RGB" or options["do_convert_rgb"])
    ):
        return _Item(
            (3, image.height, image.width), lambda start, stop: pixels_of(processor.convert_to_rgb(image))
        )
    return None


def _video_item(video: object) -> _Item | None:
    return _Item(tuple(video.shape), lambda start, stop: video[start:stop]) if _is_rgb(video, 4) else None


def _uncovered(
    site: Site, processor: upstream.PixelProcessor, items: list[Any], options: Mapping[str, Any]
) -> str | None:
    # SGLang's GPU subclasses leave CPU images to their parent.
    if type(processor) is not site.owner and not type(processor).__module__.endswith(
        ".exact_gpu_image_preprocess"
    ):
        return f"{type(processor).__name__} is a subclass"
    if any(callable(value) for value in vars(processor).values()):
        return "a method of the processor is hooked"
    if not items or None in items:
        return "the media is not 8-bit RGB on the CPU"
    if not options.get("do_resize") or not (options.get("do_normalize") or options.get("do_rescale")):
        return "resizing or scaling is switched off"
    if not CPU_KERNEL.is_built((job.current().pixel_dtype or torch.float32).itemsize, options["patch_size"]):
        return "its kernel was not built with the processor"
    return None


def _to_features(
    site: Site,
    processor: upstream.PixelProcessor,
    items: list[Any],
    options: Mapping[str, Any],
    keys: Sequence[str],
) -> Any:
    """The processor's result, or None if stock must make it."""
    if not site.patch.ready():
        return None
    if reason := _uncovered(site, processor, items, options):
        site.patch.step_aside(reason)
        return None
    site.patch.ran()
    patch, temporal = options["patch_size"], options["temporal_patch_size"]
    sizes = [resized_shape(processor, item.shape, options) for item in items]
    steps = [-(-item.shape[0] // temporal) if len(item.shape) == 4 else 1 for item in items]
    grid = [(t, height // patch, width // patch) for t, (height, width) in zip(steps, sizes)]
    counts = [t * h * w for t, h, w in grid]
    if not all(counts):  # a very thin image shrinks to nothing; what follows is stock's to say
        return None
    if site.patch.sibling("grid_limit"):
        check_total(sum(counts))

    # Stock's own arithmetic on every byte value, so that looking a byte up gives the same bits.
    table = processor.rescale_and_normalize(_EVERY_BYTE, *(options[name] for name in _NORMALIZATION))
    table = table.reshape(3, 256).to(job.current().pixel_dtype or table.dtype)
    out = allocate((sum(counts), 3 * temporal * patch * patch), table.dtype)
    for item, size, t, rows in zip(items, sizes, steps, out.split(counts)):
        resize = partial(resize_to, processor, size=size, resample=options["resample"])
        _fill(rows.view(t, -1, rows.shape[1]), item, resize, table, options)
    result_class = sys.modules[site.owner.__module__].BatchFeature  # images and videos each have their own
    return result_class(dict(zip(keys, (out, torch.tensor(grid)))), tensor_type=options.get("return_tensors"))


def _fill(
    steps: torch.Tensor,
    item: _Item,
    resize: Callable[..., torch.Tensor],
    table: torch.Tensor,
    options: Mapping[str, Any],
) -> None:
    """Write one item's patches, a few time steps at a time."""
    patch, merge, temporal = options["patch_size"], options["merge_size"], options["temporal_patch_size"]
    chunk = max(1, _CHUNK_BYTES // (3 * temporal * item.shape[-2] * item.shape[-1]))
    for start in range(0, len(steps), chunk):
        job.raise_if_cancelled()
        frames = resize(item.read(start * temporal, (start + chunk) * temporal))
        patchify(frames[:, :3], table, patch, merge, temporal, out=steps[start : start + chunk].flatten(0, 1))
