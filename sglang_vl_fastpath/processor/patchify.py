"""Turns decoded pixels into the tower's patches: in one pass on a CPU, or else by transformers' processor."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from sglang_vl_fastpath.common.media import Kind, SizeHW
from sglang_vl_fastpath.ops.byte_tables import Table
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL, allocate, patchify
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.image import pillow
from sglang_vl_fastpath.processor.image.sizing import Pixels, pre_resized
from sglang_vl_fastpath.processor.models.hf_config import EVERY_BYTE, HfProcessorConfig
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.types import FrameList, PlannedItem, PreparedItem
from sglang_vl_fastpath.processor.workers.stopwatch import Stopwatch

_T = TypeVar("_T")

FEATURE_NAMES: Mapping[Kind, str] = {"image": "pixel_values", "video": "pixel_values_videos"}
# As in SGLang: what one call may take of the GPU, and what a pixel takes before and after its resize
GPU_BYTES_A_CALL = 512 << 20
_SOURCE_BYTES_A_PIXEL = 18
_TARGET_BYTES_A_PIXEL = 24
_CHUNK_BYTES = 8 << 20  # of frames that are resized at a time on a CPU
_AMBIGUOUS_HEIGHTS = (1, 3, 4)  # where channels come last, transformers takes such a height for the channels


class _Feature(NamedTuple):
    values: torch.Tensor
    grid: tuple[int, ...]
    byte_table: bytes | None  # if the values are 8-bit pixels


def patchify_images(ctx: RequestContext, items: Sequence[PlannedItem[Pixels]]) -> list[PreparedItem]:
    """Returns a prepared item for each of the decoded images."""
    plans = [item.plan for item in items]
    with Stopwatch("image") as watch:
        features = _image_features(ctx, [pre_resized(item.handle, item.plan) for item in items], plans)
    all_patches = max(sum(len(feature.values) for feature in features), 1)
    return [
        _prepared(item, feature, watch.seconds * len(feature.values) / all_patches)
        for item, feature in zip(items, features)
    ]


def patchify_video(ctx: RequestContext, item: PlannedItem[FrameList], is_ready: bool) -> PreparedItem:
    """Returns the prepared video. `is_ready` says that its frames are as a client sent them."""
    ctx.raise_if_cancelled()
    with Stopwatch("video") as watch:
        feature = _video_feature(ctx, item.handle, item.plan, is_ready)
    return _prepared(item, feature, watch.seconds)


def _prepared(item: PlannedItem, feature: _Feature, cost: float) -> PreparedItem:
    metadata = replace(item, cost=item.cost + cost).metadata(feature.grid, feature.byte_table)
    return PreparedItem(feature.values, (metadata,))


def _image_features(ctx: RequestContext, images: Sequence[Pixels], plans: Sequence[Plan]) -> list[_Feature]:
    config = plans[0].processor_config  # those of a request's images differ only in their floor
    are_rgb = all(_is_8_bit_rgb(image) and plan.num_patches for image, plan in zip(images, plans))
    # Bytes hold an image's frame once, so bounds that count it twice must be divisible.
    has_odd_bounds = config.bounds_count_all_frames and any(
        bound % config.temporal_patch_size for plan in plans for bound in plan.processor_config.pixel_bounds
    )
    as_bytes = are_rgb and not has_odd_bounds and _sends_bytes(ctx, config)
    if _uses_one_pass(ctx, config, images, are_rgb, as_bytes):
        frames = (
            pillow.to_tensor(image) if isinstance(image, Image.Image) else image[None] for image in images
        )
        return [_in_one_pass(ctx, frame, plan, as_bytes) for frame, plan in zip(frames, plans)]

    placement = ctx.placement
    value_bytes = 1 if as_bytes else config.temporal_patch_size * (placement.dtype or torch.float32).itemsize
    batches = list(_batches_for_gpu(plans))
    room = placement.gpu_feature_budget() if len(batches) > 1 else math.inf
    features: list[_Feature] = []
    for batch in batches:
        device = placement.resize_devices["image"]
        gpu_bytes = sum(3 * math.prod(plan.size_hw) * value_bytes for plan in plans[batch])
        if (
            placement.resizes_large_images_on_cpu
            and _gpu_bytes_to_resize(plans[batch.start]) > GPU_BYTES_A_CALL
        ):
            device, gpu_bytes = "cpu", 0
        stays_on_gpu = placement.keeps_features_on_gpu and gpu_bytes <= room
        if stays_on_gpu:
            room -= gpu_bytes
        own_config = plans[batch.start].processor_config
        features += _by_transformers(ctx, own_config, images[batch], device, as_bytes, stays_on_gpu, {})
    return features


def _batches_for_gpu(plans: Sequence[Plan]) -> Iterator[slice]:
    """Yields the ranges of images that one call may resize.

    An image that is too large is alone in its range.
    """
    start = 0
    total = 0
    for index, plan in enumerate(plans):
        cost = _gpu_bytes_to_resize(plan)
        has_other_config = plan.processor_config is not plans[start].processor_config
        if index > start and (has_other_config or total + cost > GPU_BYTES_A_CALL):
            yield slice(start, index)
            start, total = index, 0
        total += cost
    yield slice(start, len(plans))


def _gpu_bytes_to_resize(plan: Plan) -> int:
    return _SOURCE_BYTES_A_PIXEL * math.prod(plan.source_hw) + _TARGET_BYTES_A_PIXEL * math.prod(plan.size_hw)


def _video_feature(ctx: RequestContext, frames: FrameList, plan: Plan, is_ready: bool) -> _Feature:
    config = plan.processor_config
    planes = _ready_frames_as_planes(frames, plan) if is_ready else torch.as_tensor(frames)
    is_rgb = planes is not None and _is_8_bit_rgb(planes) and _is_read_rightly(ctx, plan, planes.shape[2])
    as_bytes = is_rgb and _sends_bytes(ctx, config)
    if _uses_one_pass(ctx, config, [planes], is_rgb, as_bytes) and planes is not None:
        return _in_one_pass(ctx, planes, plan, as_bytes)

    kwargs = {"do_sample_frames": False}
    if planes is not None:
        frames = planes
        if is_rgb and not config.why_not_plain and planes.shape[2:] == plan.size_hw:
            kwargs["do_resize"] = False  # the frames were resized while they were decoded
        elif not is_rgb and ctx.family.stock_has_channels_last:
            frames = planes.permute(0, 2, 3, 1)
    device = ctx.placement.resize_devices["video"]
    return _by_transformers(
        ctx, config, [frames], device, as_bytes, ctx.placement.keeps_features_on_gpu, kwargs
    )[0]


def _ready_frames_as_planes(frames: FrameList, plan: Plan) -> torch.Tensor | None:
    """Returns a client's frames as 8-bit (count, 3, height, width), or None if transformers
    must read them.
    """
    if isinstance(frames, list | tuple):
        if len({np.shape(frame) for frame in frames}) > 1 or isinstance(frames[0], torch.Tensor):
            return None
        frames = np.stack(frames)
    planes = torch.as_tensor(frames)
    if planes.shape[2:] != plan.source_hw:
        planes = planes.permute(0, 3, 1, 2)
    return planes if _is_8_bit_rgb(planes) and not plan.processor_config.why_not_plain else None


def resizes_as_planned(ctx: RequestContext, plan: Plan, size_hw: SizeHW) -> bool:
    """Returns whether transformers would bring frames of this size to just the plan's size."""
    return not plan.processor_config.why_not_plain and _is_read_rightly(ctx, plan, size_hw[0])


def _is_read_rightly(ctx: RequestContext, plan: Plan, height: int) -> bool:
    is_ambiguous = ctx.family.stock_has_channels_last and height in _AMBIGUOUS_HEIGHTS
    return not is_ambiguous and plan.num_patches > 0


def resize_as_transformers(frames: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Returns the frames at the plan's final size."""
    config = plan.processor_config
    height, width = plan.size_hw
    size = SizeDict(height=height, width=width)
    return TorchvisionBackend.resize(config.hf_media_processor, frames, size, config["resample"])


def is_out_of_memory(error: RuntimeError) -> bool:
    return "out of memory" in str(error).lower()


def with_cpu_retry(ctx: RequestContext, device: str | None, work: Callable[[str | None], _T]) -> _T:
    """Returns `work(device)`, or `work("cpu")` if the GPU is full and SGLang would retry too."""
    try:
        return work(device)
    except RuntimeError as error:
        if device in (None, "cpu") or not (ctx.placement.retries_on_cpu and is_out_of_memory(error)):
            raise
    torch.cuda.empty_cache()
    return work("cpu")


def _is_8_bit_rgb(pixels: Pixels) -> bool:
    if isinstance(pixels, Image.Image):
        return pixels.mode == "RGB" and min(pixels.size) > 0
    return pixels.dtype == torch.uint8 and pixels.numel() > 0 and pixels.dim() >= 3 and pixels.shape[-3] == 3


def _sends_bytes(ctx: RequestContext, config: HfProcessorConfig) -> bool:
    return not config.why_no_look_up and ctx.switches.use("byte_pixels")


def _value_table(ctx: RequestContext, config: HfProcessorConfig) -> torch.Tensor:
    return config.value_table.to(ctx.placement.dtype or config.value_table.dtype)


def _byte_table(ctx: RequestContext, config: HfProcessorConfig) -> bytes:
    """Returns what the scheduler needs to expand bytes.

    An image is sent as one frame, which the scheduler repeats to fill a time step.
    """
    repeats = config.temporal_patch_size if config.kind == "image" else 1
    return Table(_value_table(ctx, config), repeats).pack()


def _uses_one_pass(
    ctx: RequestContext,
    config: HfProcessorConfig,
    media: Sequence[Pixels | None],
    is_rgb: bool,
    as_bytes: bool,
) -> bool:
    """Returns whether our CPU kernel serves, and counts the call either way."""
    if "pixels" not in ctx.switches:
        return False
    is_on_cpu = ctx.placement.resizes_on_cpu(config.kind) and all(
        getattr(pixels, "is_cpu", True) for pixels in media
    )
    if config.why_not_plain:
        reason = config.why_not_plain
    elif not (is_rgb and is_on_cpu):
        reason = "the media is not 8-bit RGB on the CPU"
    elif not CPU_KERNEL.is_built(1 if as_bytes else _value_table(ctx, config).itemsize, config.patch_size):
        reason = "its kernel was not built with the processor"
    else:
        return ctx.switches.use("pixels")
    ctx.switches.count_fallback("pixels", reason)
    return False


def _in_one_pass(ctx: RequestContext, frames: torch.Tensor, plan: Plan, as_bytes: bool) -> _Feature:
    """Resizes and cuts a few time steps at a time. An image is one frame, and may have a padding channel."""
    config = plan.processor_config
    grid = plan.grid
    table = EVERY_BYTE if as_bytes else _value_table(ctx, config)
    frames_a_step = 1 if as_bytes and config.kind == "image" else config.temporal_patch_size
    values = allocate((math.prod(grid), 3 * frames_a_step * config.patch_size**2), table.dtype)
    steps = values.view(grid[0], -1, values.shape[1])
    steps_a_chunk = max(1, _CHUNK_BYTES // (3 * frames_a_step * math.prod(frames.shape[2:])))
    for start in range(0, len(steps), steps_a_chunk):
        ctx.raise_if_cancelled()
        stop = start + steps_a_chunk
        resized = resize_as_transformers(frames[start * frames_a_step : stop * frames_a_step], plan)[:, :3]
        target = steps[start:stop].flatten(0, 1)
        patchify(resized, table, config.patch_size, config["merge_size"], frames_a_step, out=target)
    return _Feature(values, grid, _byte_table(ctx, config) if as_bytes else None)


def _by_transformers(
    ctx: RequestContext,
    config: HfProcessorConfig,
    media: Sequence[Pixels | FrameList],
    device: str | None,
    as_bytes: bool,
    stays_on_gpu: bool,
    more_kwargs: Mapping[str, object],
) -> list[_Feature]:
    """Returns a feature for each image or video, from one call of transformers' processor."""
    placement = ctx.placement
    kwargs = {**config.kwargs, **more_kwargs}
    if as_bytes:
        kwargs |= _kwargs_for_bytes(config)

    def call(on_device: str | None) -> tuple[torch.Tensor, list[list[int]]]:
        own_kwargs = kwargs | {"device": on_device} if on_device else kwargs
        with placement.memory_pool(on_device):
            result = config.hf_media_processor(list(media), return_tensors="pt", **own_kwargs)
            values = result[FEATURE_NAMES[config.kind]]
            if values.dtype == torch.float32 and placement.dtype:
                values = values.to(placement.dtype)
            if not stays_on_gpu:
                values = placement.download(values)
            return values, result[f"{config.kind}_grid_thw"].tolist()

    values, grids = with_cpu_retry(ctx, device, call)
    byte_table = _byte_table(ctx, config) if as_bytes else None
    shares = values.split([math.prod(grid) for grid in grids])
    return [_Feature(share, tuple(grid), byte_table) for share, grid in zip(shares, grids)]


def _kwargs_for_bytes(config: HfProcessorConfig) -> dict[str, object]:
    """Returns the arguments with which transformers only resizes and cuts, and writes an
    image's frame once.
    """
    kwargs: dict[str, object] = {"do_rescale": False, "do_normalize": False}
    if config.kind == "image":
        kwargs["temporal_patch_size"] = 1
        if config.bounds_count_all_frames:  # its bounds counted both frames
            least, most = (int(bound) // config.temporal_patch_size for bound in config.pixel_bounds)
            kwargs["size"] = {"shortest_edge": least, "longest_edge": most}
    return kwargs
