"""Turns pixels into a tower's patches: in one pass on a CPU, or else by transformers' own processor."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from sglang_vl_fastpath.ops.byte_tables import Table
from sglang_vl_fastpath.ops.pixels import CPU_KERNEL, allocate, patchify
from sglang_vl_fastpath.processor.form import EVERY_BYTE, Form, Sides
from sglang_vl_fastpath.processor.job import Job
from sglang_vl_fastpath.processor.pillow import pixels_of
from sglang_vl_fastpath.processor.plan import Plan

_T = TypeVar("_T")

FEATURES = {"image": "pixel_values", "video": "pixel_values_videos"}
_CHUNK_BYTES = 8 << 20
# As in SGLang: what one call may take of the card, and what each pixel takes before and after its resize
_CARD_BYTES, _SOURCE_BYTES, _TARGET_BYTES = 512 << 20, 18, 24
_AMBIGUOUS_HEIGHTS = (1, 3, 4)  # which transformers takes for the channels, where those come last


class Patches(NamedTuple):
    feature: torch.Tensor
    grid: tuple[int, ...]
    table: bytes | None  # if the feature is 8-bit pixels


def of_images(job: Job, images: Sequence[Any], plans: Sequence[Plan]) -> list[Patches]:
    """All have one form."""
    form, placement = plans[0].form, job.placement
    are_plain = all(_is_rgb(image) and plan.patches for image, plan in zip(images, plans))
    has_one_frame_too = not (form.counts_the_clip and any(bound % form.temporal for bound in form.bounds))
    as_bytes = (
        are_plain and not form.why_no_look_up and has_one_frame_too and job.switches.runs("byte_pixels")
    )
    if _takes_one_pass(job, form, images, are_plain, as_bytes):
        frames = (pixels_of(image) if isinstance(image, Image.Image) else image[None] for image in images)
        return [_in_one_pass(job, one, plan, as_bytes) for one, plan in zip(frames, plans)]
    made: list[Patches] = []
    batches = list(_batches(plans))
    room = placement.room_on_the_card() if len(batches) > 1 else math.inf
    for places, is_too_large in batches:
        on_the_cpu = is_too_large and placement.resizes_large_images_on_the_cpu
        some = [images[place] for place in places], [plans[place] for place in places]
        value_bytes = 1 if as_bytes else form.temporal * (placement.dtype or torch.float32).itemsize
        size = 0 if on_the_cpu else sum(3 * math.prod(plan.size) * value_bytes for plan in some[1])
        may_stay = placement.keeps_features_on_the_card and size <= room
        room -= size if may_stay else 0
        device = "cpu" if on_the_cpu else placement.devices["image"]
        made += _by_transformers(job, *some, device, as_bytes, may_stay)
    return made


def of_a_video(job: Job, frames: Any, plan: Plan, is_as_given: bool) -> Patches:
    if is_as_given:
        frames, is_as_given = _as_planes(frames, plan)
    is_rgb = not is_as_given and _is_rgb(frames) and _is_read_rightly(job, plan, frames.shape[2:])
    as_bytes = is_rgb and not plan.form.why_no_look_up and job.switches.runs("byte_pixels")
    if _takes_one_pass(job, plan.form, [frames], is_rgb, as_bytes):
        return _in_one_pass(job, frames, plan, as_bytes)
    options = {"do_sample_frames": False}
    if is_rgb and not plan.form.why_not_plain and frames.shape[2:] == plan.size:
        options["do_resize"] = False  # a stream may have done that
    elif not (is_rgb or is_as_given) and job.family.has_channels_last:
        frames = frames.permute(0, 2, 3, 1)
    device, may_stay = job.placement.devices["video"], job.placement.keeps_features_on_the_card
    return _by_transformers(job, [frames], [plan], device, as_bytes, may_stay, options)[0]


def is_plain(job: Job, plan: Plan, sides: Sides) -> bool:
    """Whether transformers would give frames of this size just the plan's size."""
    return not plan.form.why_not_plain and _is_read_rightly(job, plan, sides)


def _is_read_rightly(job: Job, plan: Plan, sides: Sides) -> bool:
    return not (job.family.has_channels_last and sides[0] in _AMBIGUOUS_HEIGHTS) and plan.patches > 0


def resized(frames: torch.Tensor, plan: Plan) -> torch.Tensor:
    """To the plan's final size, as transformers does it."""
    height, width = plan.size
    return TorchvisionBackend.resize(
        plan.form.part, frames, SizeDict(height=height, width=width), plan.form["resample"]
    )


def is_out_of_memory(error: RuntimeError) -> bool:
    return "out of memory" in str(error).lower()


def retried_on_the_cpu(job: Job, device: str | None, work: Callable[[Any], _T]) -> _T:
    """As SGLang does when the card is full. `work` takes the device, and writes to nothing."""
    try:
        return work(device)
    except RuntimeError as error:
        if device in (None, "cpu") or not (job.placement.retries_on_the_cpu and is_out_of_memory(error)):
            raise
    torch.cuda.empty_cache()
    return work("cpu")


def _is_rgb(pixels: object) -> bool:
    if isinstance(pixels, Image.Image):
        return pixels.mode == "RGB" and min(pixels.size) > 0
    is_bytes = isinstance(pixels, torch.Tensor) and pixels.dtype == torch.uint8 and pixels.numel() > 0
    return is_bytes and pixels.dim() >= 3 and pixels.shape[-3] == 3  # type: ignore[attr-defined]


def _as_planes(frames: Any, plan: Plan) -> tuple[Any, bool]:
    """Frames that a client gave, as 8-bit planes if they are such. And whether they are still as given."""
    if isinstance(frames, list | tuple):
        if len({np.shape(frame) for frame in frames}) > 1 or isinstance(frames[0], torch.Tensor):
            return frames, True
        frames = np.stack(frames)
    planes = torch.as_tensor(frames)
    planes = planes if planes.shape[2:] == plan.sides else planes.permute(0, 3, 1, 2)
    return (planes, False) if _is_rgb(planes) and not plan.form.why_not_plain else (frames, True)


def _table(job: Job, form: Form) -> torch.Tensor:
    return form.table.to(job.placement.dtype or form.table.dtype)


def _packed(job: Job, form: Form) -> bytes:
    """An image is sent once, although it fills its time step."""
    return Table(_table(job, form), form.temporal if form.kind == "image" else 1).pack()


def _takes_one_pass(job: Job, form: Form, media: Sequence[Any], is_rgb: bool, as_bytes: bool) -> bool:
    if "pixels" not in job.switches:
        return False
    is_here = job.placement.is_cpu(form.kind) and all(getattr(one, "is_cpu", True) for one in media)
    reason = form.why_not_plain or (None if is_rgb and is_here else "the media is not 8-bit RGB on the CPU")
    if not reason and not CPU_KERNEL.is_built(1 if as_bytes else _table(job, form).itemsize, form.patch):
        reason = "its kernel was not built with the processor"
    job.switches.step_aside("pixels", reason) if reason else job.switches.count(["pixels"])
    return not reason


def _in_one_pass(job: Job, frames: torch.Tensor, plan: Plan, as_bytes: bool) -> Patches:
    """A few time steps at a time. An image is one frame, which may have a fourth channel as padding."""
    form, grid = plan.form, plan.grid
    table = EVERY_BYTE if as_bytes else _table(job, form)
    temporal = 1 if as_bytes and form.kind == "image" else form.temporal
    out = allocate((math.prod(grid), 3 * temporal * form.patch**2), table.dtype)
    steps = out.view(grid[0], -1, out.shape[1])
    chunk = max(1, _CHUNK_BYTES // (3 * temporal * math.prod(frames.shape[2:])))
    for start in range(0, len(steps), chunk):
        job.raise_if_cancelled()
        some = resized(frames[start * temporal : (start + chunk) * temporal], plan)[:, :3]
        target = steps[start : start + chunk].flatten(0, 1)
        patchify(some, table, form.patch, form["merge_size"], temporal, out=target)
    return Patches(out, grid, _packed(job, form) if as_bytes else None)


def _batches(plans: Sequence[Plan]) -> Iterator[tuple[list[int], bool]]:
    """The places of images that fit the card together, and whether they are one that does not."""
    places: list[int] = []
    total = 0
    for place, plan in enumerate(plans):
        cost = _SOURCE_BYTES * math.prod(plan.sides) + _TARGET_BYTES * math.prod(plan.size)
        if places and total + cost > _CARD_BYTES:
            yield places, total > _CARD_BYTES
            places, total = [], 0
        places, total = [*places, place], total + cost
    yield places, total > _CARD_BYTES


def _by_transformers(
    job: Job,
    media: list[Any],
    plans: list[Plan],
    device: str | None,
    as_bytes: bool,
    may_stay: bool,
    more: dict[str, bool] | None = None,
) -> list[Patches]:
    form, placement = plans[0].form, job.placement
    options = {**form.options, **(more or {}), **(_options_for_bytes(form) if as_bytes else {})}

    def call(where: str | None) -> tuple[torch.Tensor, list[list[int]]]:
        with placement.pool(where):
            result = form.part(media, return_tensors="pt", **options | ({"device": where} if where else {}))
            values = result[FEATURES[form.kind]]
            if values.dtype == torch.float32 and placement.dtype:
                values = values.to(placement.dtype)
            return values if may_stay else placement.download(values), result[
                f"{form.kind}_grid_thw"
            ].tolist()

    values, grids = retried_on_the_cpu(job, device, call)
    features, table = (
        values.split([math.prod(grid) for grid in grids]),
        _packed(job, form) if as_bytes else None,
    )
    return [Patches(feature, tuple(grid), table) for feature, grid in zip(features, grids)]


def _options_for_bytes(form: Form) -> dict[str, object]:
    """transformers' own resizing, as on a GPU, with the normalisation left out and an image's frame once."""
    options: dict[str, object] = {"do_rescale": False, "do_normalize": False}
    if form.kind == "image":
        options["temporal_patch_size"] = 1
        if form.counts_the_clip:  # its bounds counted both frames
            least, most = (int(bound) // form.temporal for bound in form.bounds)
            options["size"] = {"shortest_edge": least, "longest_edge": most}
    return options
