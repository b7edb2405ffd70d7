"""Adapters for transformers' image and video processors: resize as they do, then one pass to patches."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard, cast

import torch
from PIL import Image

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.byte_tables import Table
from sglang_vl_fastpath.media.pillow import pixels_of
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL, allocate, patchify
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend.grid_limit import check_total

_NORMALIZATION = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_RESULTS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}
_NOT_ON_THE_CPU = "the media is not 8-bit RGB on the CPU"
_SWITCHED_OFF = "resizing or scaling is switched off"
_CHUNK_BYTES = 8 << 20
_EVERY_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(1, 3, 1, 1)


class _Item(NamedTuple):
    shape: tuple[int, ...]  # (3, height, width), after the frame count for a video
    read: Callable[[int, int], torch.Tensor]  # frames start to stop, as (count, 3 or 4, height, width)
    is_cpu: bool = True


def images(site: Site, self: upstream.PixelProcessor, images: object, *args: object, **options: Any) -> Any:
    is_plain = not args and options.get("input_data_format") is None and isinstance(images, list | tuple)
    items = [_image_item(self, one, options) for one in cast(list, images)] if is_plain else []
    return _prepare(site, self, "image", items, options, partial(site.original, self, images, *args))


def videos(
    site: Site, self: upstream.PixelProcessor, videos: Sequence[object], *args: object, **options: Any
) -> Any:
    items = [] if args else [_video_item(video) for video in videos]
    return _prepare(site, self, "video", items, options, partial(site.original, self, videos, *args))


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
    if not isinstance(value, torch.Tensor) or value.dtype != torch.uint8:
        return False
    return value.dim() == dims and value.shape[-3] == 3 and value.numel() > 0


def _image_item(
    processor: upstream.PixelProcessor, image: object, options: Mapping[str, Any]
) -> _Item | None:
    if _is_rgb(image, 3):
        return _Item(tuple(image.shape), lambda start, stop: image[None], image.is_cpu)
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
    if not _is_rgb(video, 4):
        return None
    return _Item(tuple(video.shape), lambda start, stop: video[start:stop], video.is_cpu)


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
        return _NOT_ON_THE_CPU
    return None if options.get("do_normalize") or options.get("do_rescale") else _SWITCHED_OFF


def _why_no_pass(
    items: Sequence[_Item], kind: str, options: Mapping[str, Any], table: torch.Tensor
) -> str | None:
    device = torch.device((kind == "image" and options.get("device")) or "cpu")  # a video has moved already
    if device.type != "cpu" or not all(item.is_cpu for item in items):
        return _NOT_ON_THE_CPU
    if not options.get("do_resize"):
        return _SWITCHED_OFF
    is_built = CPU_KERNEL.is_built(table.itemsize, options["patch_size"])
    return None if is_built else "its kernel was not built with the processor"


def _prepare(
    site: Site,
    processor: upstream.PixelProcessor,
    kind: str,
    items: list[Any],
    options: Mapping[str, Any],
    stock: Callable[..., Any],
) -> Any:
    if not site.patch.ready():
        return stock(**options)
    if reason := _uncovered(site, processor, items, options):
        site.patch.step_aside(reason)
        return stock(**options)
    # Stock's own arithmetic on every byte value, so that looking a byte up gives the same bits.
    table = processor.rescale_and_normalize(_EVERY_BYTE, *(options[name] for name in _NORMALIZATION))
    table = table.reshape(3, 256).to(job.current().pixel_dtype or table.dtype)
    temporal, tables = options["temporal_patch_size"], job.current().tables
    repeats = temporal if kind == "image" else 1
    if tables and tables.admit(kind, Table(table, repeats)):
        table, temporal = _EVERY_BYTE.view(3, 256), temporal // repeats
        stock = partial(_bytes_from_stock, stock, processor, items, repeats)
        if as_bytes := site.patch.sibling("byte_pixels"):
            as_bytes.ran()
    if reason := _why_no_pass(items, kind, options, table):
        site.patch.step_aside(reason)
        return stock(**options)
    site.patch.ran()
    result = _one_pass(site, processor, items, options, table, temporal)
    if result is None:
        return stock(**options)
    result_class = sys.modules[site.owner.__module__].BatchFeature  # images and videos each have their own
    return result_class(dict(zip(_RESULTS[kind], result)), tensor_type=options.get("return_tensors"))


def _bytes_from_stock(
    stock: Callable[..., Any],
    processor: upstream.PixelProcessor,
    items: Sequence[_Item],
    repeats: int,
    **options: Any,
) -> Any:
    """Stock's own resizing, as on a GPU, with the normalisation left out and an image's frame only once."""
    options |= {"do_rescale": False, "do_normalize": False}
    if repeats == 1:
        return stock(**options)
    once = options | {"temporal_patch_size": 1}
    shapes = {item.shape for item in items} if options.get("do_resize") else ()
    if all(
        resized_shape(processor, shape, once) == resized_shape(processor, shape, options) for shape in shapes
    ):
        return stock(**once)
    result = stock(**options)  # GLM's limits on an image's size count both frames
    result["pixel_values"] = result["pixel_values"].unflatten(1, (3, repeats, -1))[:, :, 0].flatten(1)
    return result


def _one_pass(
    site: Site,
    processor: upstream.PixelProcessor,
    items: Sequence[_Item],
    options: Mapping[str, Any],
    table: torch.Tensor,
    temporal: int,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The patches, with `temporal` frames in each, and their grid."""
    patch = options["patch_size"]
    sizes = [resized_shape(processor, item.shape, options) for item in items]
    steps = [-(-item.shape[0] // temporal) if len(item.shape) == 4 else 1 for item in items]
    grid = [(t, height // patch, width // patch) for t, (height, width) in zip(steps, sizes)]
    counts = [t * h * w for t, h, w in grid]
    if not all(counts):  # a very thin image shrinks to nothing; what follows is stock's to say
        return None
    if site.patch.sibling("grid_limit"):
        check_total(sum(counts))
    out = allocate((sum(counts), 3 * temporal * patch * patch), table.dtype)
    for item, size, t, rows in zip(items, sizes, steps, out.split(counts)):
        resize = partial(resize_to, processor, size=size, resample=options["resample"])
        _fill(rows.view(t, -1, rows.shape[1]), item, resize, table, (patch, options["merge_size"], temporal))
    return out, torch.tensor(grid)


def _fill(
    steps: torch.Tensor,
    item: _Item,
    resize: Callable[..., torch.Tensor],
    table: torch.Tensor,
    sizes: tuple[int, int, int],
) -> None:
    """Write one item's patches, a few time steps at a time."""
    patch, merge, temporal = sizes
    chunk = max(1, _CHUNK_BYTES // (3 * temporal * item.shape[-2] * item.shape[-1]))
    for start in range(0, len(steps), chunk):
        job.raise_if_cancelled()
        frames = resize(item.read(start * temporal, (start + chunk) * temporal))
        patchify(frames[:, :3], table, patch, merge, temporal, out=steps[start : start + chunk].flatten(0, 1))
