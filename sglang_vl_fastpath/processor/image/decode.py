"""Opens an image and plans it from its header, and later decodes it with the fixes that it needs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.image import alpha, metadata, png, sizing
from sglang_vl_fastpath.processor.image.sizing import Pixels
from sglang_vl_fastpath.processor.models.sizing import is_stretched, shown_hw
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.types import LoadedMedia, MediaRequest, PlannedItem
from sglang_vl_fastpath.processor.validation.errors import naming_image_errors
from sglang_vl_fastpath.processor.validation.grids import check_plan
from sglang_vl_fastpath.processor.workers.stopwatch import Stopwatch

_BIT_DEPTHS = (10, 12, 16)  # cameras and scanners store these in a 16-bit file, which does not say which
# For each of EXIF's orientations: whether rows become columns, and which axes are then flipped
_TURNS = {
    2: (False, [2]),
    3: (False, [1, 2]),
    4: (False, [1]),
    5: (True, []),
    6: (True, [2]),
    7: (True, [1, 2]),
    8: (True, [1]),
}


class ImageHandle(NamedTuple):
    """An image that is open, and not yet decoded."""

    content: object  # its file's bytes, or the image or array that it came as
    file: Image.Image | None  # at the page to decode. None for an array, and if Pillow cannot read it
    header: metadata.Header
    pixel_aspect: float  # of the upright image. It is 1 unless `pixel_shape` acts
    fixes: frozenset[str]  # the fixes that have acted so far


def probe_and_plan(ctx: RequestContext, key: str, media: LoadedMedia) -> PlannedItem[ImageHandle]:
    """Returns the image with its plan. Runs in a loader's thread."""
    ctx.raise_if_cancelled()
    request = media.request
    with Stopwatch("image") as watch, naming_image_errors(request):
        handle = open_image(ctx, media.content, request.page)
        # A file that Pillow cannot open goes to SGLang's loader, which says why, or decodes it on a GPU.
        size_hw = upright_hw(handle) or sizing.size_of(decode_image(ctx, handle)[0])
    plan = _plan(ctx, request, size_hw, handle.pixel_aspect)
    return PlannedItem(media, key, plan, handle, matches_digest=bool(media.digest), cost=watch.seconds)


def decode_item(ctx: RequestContext, item: PlannedItem[ImageHandle]) -> PlannedItem[Pixels]:
    """Returns the item with its pixels in place of its handle. Runs in a loader's thread."""
    ctx.raise_if_cancelled()
    request = item.media.request
    with Stopwatch("image") as watch, naming_image_errors(request):
        pixels, fixes = decode_image(ctx, item.handle)
    plan = item.plan
    # Without `upright_photos` a turned photo may stay on its side, and a PNG's turn may follow its pixels.
    if sizing.size_of(pixels) != plan.source_hw:
        plan = _plan(ctx, request, sizing.size_of(pixels), item.handle.pixel_aspect)
    plan = replace(plan, fixes=plan.fixes | fixes, shown_hw=_shown_hw(item, plan.source_hw))
    return PlannedItem(item.media, item.key, plan, pixels, item.matches_digest, item.cost + watch.seconds)


def _shown_hw(item: PlannedItem[ImageHandle], decoded_hw: SizeHW) -> SizeHW:
    """Returns the size at which a viewer shows the image, whichever fixes are on."""
    header = item.handle.header
    size_hw = item.plan.source_hw if header.is_sideways else decoded_hw
    pixel_aspect = header.upright_pixel_aspect
    return shown_hw(size_hw, pixel_aspect) if is_stretched(pixel_aspect) else size_hw


def _plan(ctx: RequestContext, request: MediaRequest, size_hw: SizeHW, pixel_aspect: float) -> Plan:
    config = ctx.configs["image"]
    options, fixes = ctx.family.with_server_limits(config, request.options)
    plan = sizing.plan_image(config.processor_config, size_hw, pixel_aspect, options)
    check_plan(request, plan)
    return replace(plan, fixes=fixes)


def open_image(ctx: RequestContext, content: object, page: int | None = None) -> ImageHandle:
    """Returns the image at `page`, or at its only page. This reads the header alone."""
    switches = ctx.switches
    fixes = set()
    file = metadata.open_file(content)
    if file is None and metadata.is_heif(content) and switches.use("heic_photos"):
        metadata.teach_pillow_heif()
        file = metadata.open_file(content)
    if file and file is not content and file.format == "TIFF" and "tiff_pages" in switches:
        if page is not None:
            file.seek(page)
            fixes.add("tiff_pages")
        elif metadata.seek_only_page(switches, file) > 0:  # a thumbnail comes before it
            fixes.add("tiff_pages")

    header = metadata.read_header(file) if file else metadata.Header()
    pixel_aspect = header.upright_pixel_aspect
    if "pixel_shape" in switches and is_stretched(pixel_aspect):
        fixes.add("pixel_shape")
    else:
        pixel_aspect = 1
    return ImageHandle(content, file, header, pixel_aspect, frozenset(fixes))


def upright_hw(handle: ImageHandle) -> SizeHW | None:
    """Returns the size that the header gives for the upright image, or None if there is no header."""
    file = handle.file
    if file is None:
        return None
    is_turned_by_pillow = file.format == "TIFF"
    if handle.header.is_sideways and not is_turned_by_pillow:
        return file.width, file.height
    return file.height, file.width


def decode_image(ctx: RequestContext, handle: ImageHandle) -> tuple[Pixels, frozenset[str]]:
    """Returns the pixels, and the fixes that acted on them."""
    if isinstance(handle.content, np.ndarray | torch.Tensor):
        return torch.as_tensor(handle.content), frozenset()
    fixes = handle.fixes
    pixels = _load_pixels(ctx, handle)
    if "upright_photos" in ctx.switches:
        orientation = _orientation_left_undone(pixels, handle)
        if orientation > 1:
            pixels = _turn_upright(pixels, orientation)
            fixes |= {"upright_photos"}
    if isinstance(pixels, Image.Image):
        pixels, colour_fixes = _as_rgb(ctx, pixels)
        fixes |= colour_fixes
    return pixels, fixes


def _load_pixels(ctx: RequestContext, handle: ImageHandle) -> Pixels:
    """Returns what SGLang's loader makes of the image. A plain PNG gets a quicker decoder."""
    source = handle.content
    array = png.decode_if_plain(ctx.switches, handle.content, handle.file)
    if array is not None:
        if array.shape[2] == 3:
            return torch.from_numpy(array).permute(2, 0, 1)
        source = Image.fromarray(array)  # this shares the memory
    elif handle.file:
        gpu_may_decode = handle.file.format in ("JPEG", "MPO") and torch.cuda.is_available()
        source = handle.content if gpu_may_decode else handle.file
    with upstream.separate_media_budget():
        pixels, _ = upstream.load(upstream.ImageLoader).load_image(source, ctx.placement.gpu_image_decode)
    return pixels


def _orientation_left_undone(pixels: Pixels, handle: ImageHandle) -> int:
    """Returns the turn that the loader has not made.

    SGLang 0.5 makes none, and 1.0 none if a tag is malformed.
    """
    if isinstance(pixels, torch.Tensor):
        return 1 if upstream.loader_turns_photos() else handle.header.orientation
    is_a_turned_copy = pixels.format is None and pixels is not handle.content
    return 1 if is_a_turned_copy else metadata.orientation_of(pixels)


def _turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    if isinstance(pixels, torch.Tensor):
        is_transposed, flipped_axes = _TURNS[orientation]
        return (pixels.transpose(1, 2) if is_transposed else pixels).flip(flipped_axes)
    bare = pixels.copy()  # without the tags on which Pillow has failed
    bare.info = {name: value for name, value in pixels.info.items() if name == "transparency"}
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def _as_rgb(ctx: RequestContext, loaded: Image.Image) -> tuple[Image.Image, set[str]]:
    """Returns the image in 8-bit RGB, and the fixes that acted on its colours."""
    image = loaded
    fixes = set()
    stock_chooses_background = ctx.family.stock_chooses_background
    if "deep_grey" in ctx.switches and (grey := _deep_grey_as_8_bits(image)):
        image = grey
        fixes.add("deep_grey")
    if "clear_background" in ctx.switches and (
        page := alpha.on_a_background(image, stock_chooses_background)
    ):
        image = page
        fixes.add("clear_background")
    if fixes:  # SGLang 0.5 turns GLM's images only in `smart_to_rgb`, and needs the tags there
        image.info = {name: value for name, value in loaded.info.items() if name == "exif"}
    if stock_chooses_background:
        image = upstream.loaders().smart_to_rgb(image)
    return (image if image.mode == "RGB" else image.convert("RGB")), fixes


def _deep_grey_as_8_bits(image: Image.Image) -> Image.Image | None:
    """Returns a 16-bit grey image scaled to 8 bits, or None for any other. Pillow would clip it to white."""
    if not image.mode.startswith("I"):
        return None
    values = np.asarray(image)
    if values.size == 0 or values.min() < 0:
        return None
    bits = int(values.max()).bit_length()
    if not 8 < bits <= max(_BIT_DEPTHS):
        return None
    depth = min(depth for depth in _BIT_DEPTHS if depth >= bits)
    grey = Image.fromarray((values >> (depth - 8)).astype(np.uint8))
    clear_value = image.info.get("transparency")
    if isinstance(clear_value, int):
        grey.putalpha(Image.fromarray(np.where(values == clear_value, 0, 255).astype(np.uint8)))
    return grey
