"""Decodes an image with SGLang's loader, corrects what that misreads, and plans its size."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms.functional import resize, to_pil_image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import backgrounds, image_files, png, upstream
from sglang_vl_fastpath.processor.form import Form, Sides
from sglang_vl_fastpath.processor.job import Job
from sglang_vl_fastpath.processor.limits import Limits
from sglang_vl_fastpath.processor.plan import Plan, Resize, as_shown, is_uneven

Pixels = Image.Image | torch.Tensor

_CHANNELS = (1, 3, 4)
_DEPTHS = (10, 12, 16)  # that cameras and scanners store in a 16-bit file, which does not say which
_MOST_RATIO = 200
# EXIF's orientations: whether rows become columns, and which axes are then flipped
_TURNS = {2: (0, [2]), 3: (0, [1, 2]), 4: (0, [1]), 5: (1, []), 6: (1, [2]), 7: (1, [1, 2]), 8: (1, [1])}


class Picture(NamedTuple):
    pixels: Pixels
    fixes: frozenset[str] = frozenset()  # that acted on it
    pixel_shape: float = 1  # its width over its height

    @property
    def sides(self) -> Sides:
        if isinstance(self.pixels, Image.Image):
            return self.pixels.height, self.pixels.width
        *_, height, width = _channels_first(self.pixels).shape
        return height, width


def header_of(job: Job, content: object) -> tuple[Sides, float] | None:
    """The sides that `decode` will give, and the shape of a pixel. None if only decoding can tell."""
    file = _opened(job, content, set(), None) or image_files.opened(content)
    if not isinstance(file, Image.Image):
        return None
    header = image_files.header_of(file)
    if header.orientation > 4 or (
        file.format == "PNG" and isinstance(content, bytes) and not png.ends_with_its_pixels(content)
    ):
        return None
    is_stretched = "pixel_shape" in job.switches and is_uneven(header.pixel_shape)
    return (file.height, file.width), header.pixel_shape if is_stretched else 1


def decode(job: Job, content: object, page: int | None = None) -> Picture:
    """`content` is a file's bytes, or an image that came decoded."""
    if isinstance(content, np.ndarray | torch.Tensor):
        return Picture(torch.as_tensor(content))
    fixes: set[str] = set()
    file = _opened(job, content, fixes, page)
    header = image_files.header_of(file)
    pixels = _loaded(job, content, file)
    if "upright_photos" in job.switches and (turn := _turn_left_undone(pixels, content, header)) > 1:
        pixels = _upright(pixels, turn)
        fixes.add("upright_photos")
    if isinstance(pixels, Image.Image):
        pixels = _as_rgb(job, pixels, fixes)
    shape = header.pixel_shape ** (-1 if header.orientation > 4 else 1)
    if "pixel_shape" in job.switches and is_uneven(shape):
        return Picture(pixels, frozenset({*fixes, "pixel_shape"}), shape)
    return Picture(pixels, frozenset(fixes))


def _opened(job: Job, content: object, fixes: set[str], page: int | None) -> Image.Image | None:
    """For the fixes that read its header. It stands at `page`, or at its only one."""
    if job.switches.fixes.isdisjoint(("upright_photos", "pixel_shape", "tiff_pages", "heic_photos")):
        return None
    file = image_files.opened(content)
    if file is None and image_files.is_heif(content) and job.switches.runs("heic_photos"):
        image_files.teach_pillow_heif()
    if file and page is not None:
        file.seek(page)
        fixes.add("tiff_pages")
    elif file and file is not content and file.format == "TIFF" and "tiff_pages" in job.switches:
        fixes.update(["tiff_pages"] * bool(image_files.only_page(job.switches, file)))
    return file


def _loaded(job: Job, content: object, file: Image.Image | None) -> Pixels:
    pixels = _as_a_plain_png(job, content, file)
    if pixels is not None:
        if pixels.shape[2] == 3:
            return torch.from_numpy(pixels).permute(2, 0, 1)
        content = Image.fromarray(pixels)  # which shares the memory
    elif file and not (
        file.format in ("JPEG", "MPO") and torch.cuda.is_available()
    ):  # a card needs the bytes
        content = file
    with upstream.own_budget():
        return load(upstream.ImageLoader).load_image(content, job.placement.decodes_jpeg_on_the_card)[0]


def _turn_left_undone(pixels: Pixels, content: object, header: image_files.Header) -> int:
    """SGLang 0.5 turns no photo while it loads it. 1.0 gives up if any other tag is malformed."""
    if isinstance(pixels, torch.Tensor):
        return 1 if upstream.turns_photos() else header.orientation
    is_as_read = pixels.format is not None or pixels is content  # and not a turned copy
    return image_files.orientation_of(pixels) if is_as_read else 1


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    if isinstance(pixels, torch.Tensor):
        is_transposed, flipped = _TURNS[orientation]
        return (pixels.transpose(1, 2) if is_transposed else pixels).flip(flipped)
    bare = pixels.copy()
    bare.info = {key: value for key, value in pixels.info.items() if key == "transparency"}
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def _as_rgb(job: Job, image: Image.Image, fixes: set[str]) -> Image.Image:
    loaded, chooses = image, job.family.chooses_a_background
    if "deep_grey" in job.switches and (grey := _as_8_bits(image)):
        image = grey
        fixes.add("deep_grey")
    if "clear_background" in job.switches and (page := backgrounds.laid_on_a_page(image, chooses)):
        image = page
        fixes.add("clear_background")
    if image is not loaded:  # SGLang 0.5 turns GLM's images only in the next step
        image.info = {key: value for key, value in loaded.info.items() if key == "exif"}
    if chooses:
        image = upstream.loaders().smart_to_rgb(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_a_plain_png(job: Job, content: object, file: Image.Image | None) -> np.ndarray | None:
    if not (
        "png_decoder" in job.switches and isinstance(content, bytes) and content.startswith(png.SIGNATURE)
    ):
        return None
    patch = job.switches.patches["png_decoder"]
    pixels = None if patch.idle else png.pixels_of(content, file)
    patch.left() if pixels is None else patch.ran()
    return pixels


def _as_8_bits(image: Image.Image) -> Image.Image | None:
    """Pillow clips 16-bit grey, which makes all but the darkest 0.4% of the range white."""
    if not image.mode.startswith("I"):
        return None
    values = np.asarray(image)
    bits = int(values.max()).bit_length() if values.size and values.min() >= 0 else 0
    if not 8 < bits <= _DEPTHS[-1]:
        return None
    depth = next(depth for depth in _DEPTHS if depth >= bits)
    grey = Image.fromarray((values >> depth - 8).astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


def plan(form: Form, picture: Picture, limits: Limits) -> Plan:
    """A request's limits mean one resize, as in qwen-vl-utils. transformers then leaves the image alone."""
    sides = as_shown(picture.sides, picture.pixel_shape)
    size = _asked_size(form, sides, limits) if any(limits) else None
    if size is None and sides != picture.sides:
        size = form.final_size(sides)
    return Plan(form, picture.sides, size and Resize(size), fixes=picture.fixes)


def size_for(form: Form, sides: Sides, limits: Limits) -> Sides:
    return (_asked_size(form, sides, limits) if any(limits) else None) or form.final_size(sides)


def _asked_size(form: Form, sides: Sides, limits: Limits) -> Sides | None:
    """None if it is the server's own."""
    frames = form.temporal if form.counts_the_clip else 1
    floor, ceiling = (form.bounds[0] or 1) / frames, (form.bounds[1] or math.inf) / frames
    least, most = limits.frame_bounds(frames)
    least, most = (min(max(value, floor), ceiling) for value in (least, most))
    asked, usual = (
        smart_resize(*sides, form.factor, *one) for one in ((min(least, most), most), (floor, ceiling))
    )
    if asked == usual:
        return None
    # Rounding may have passed the processor's limit on the aspect ratio, or one of the server's bounds.
    size = smart_resize(*(min(side, _MOST_RATIO * min(asked)) for side in asked), form.factor, floor, ceiling)
    return None if size == usual else size


def resized(pixels: Pixels, plan: Plan) -> Pixels:
    """After the plan's first resize, which on a CPU is Pillow's."""
    if plan.first is None:
        return pixels
    if isinstance(pixels, torch.Tensor):
        pixels = _channels_first(pixels)
        pixels = to_pil_image(pixels).convert("RGB") if pixels.is_cpu else pixels
    return resize(pixels, list(plan.first.size), plan.first.filter)


def _channels_first(image: torch.Tensor) -> torch.Tensor:
    return image if image.dim() != 3 or len(image) in _CHANNELS else image.permute(2, 0, 1)
