"""Reads what an image file says beside its pixels: its orientation, the shape of a pixel, and its pages."""

import contextlib
import io
import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, cast

from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.validation.errors import SeveralPages, UnusableImage

MOST_PAGES = 1000

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_THUMBNAIL_OR_MASK = 0b101  # these two are flags in a TIFF's NewSubfileType
_ONE_OF_SEVERAL_PAGES = 0b10
_LARGEST_THUMBNAIL = 320  # pixels along a side
_FAX_DOTS_AN_INCH = (200, 203, 204)
_FAX_LINES_AN_INCH = (98, 100, 196, 391, 392, 400)
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


class Header(NamedTuple):
    orientation: int = 1  # as EXIF numbers them
    pixel_aspect: float = 1  # a stored pixel's width over its height

    @property
    def is_sideways(self) -> bool:
        return self.orientation > 4

    @property
    def upright_pixel_aspect(self) -> float:
        return 1 / self.pixel_aspect if self.is_sideways else self.pixel_aspect


def open_file(content: object) -> Image.Image | None:
    """Returns the image without decoding it, or None if it is nothing that Pillow can read."""
    if isinstance(content, Image.Image):
        return content
    if isinstance(content, bytes):
        with contextlib.suppress(Exception):  # SGLang's loader will say what is wrong
            return Image.open(io.BytesIO(content))
    return None


def read_header(image: Image.Image) -> Header:
    return Header(orientation_of(image), _pixel_aspect_of(image))


def orientation_of(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # Pillow raises all kinds on a damaged block of tags
        if image.format == "PNG":
            # Its own `getexif` would decode it, or remember that it has no tags, which may follow its pixels.
            info, image = image.info, Image.Image()
            image.info = info
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in range(2, 9):
            return int(orientation)
    return 1


def _pixel_aspect_of(image: Image.Image) -> float:
    """Returns it from the resolution of a TIFF or a fax.

    In other files that is often junk, and viewers ignore it.
    """
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or ())
        is_a_fax = round(across) in _FAX_DOTS_AN_INCH and round(down) in _FAX_LINES_AN_INCH
        is_sound = min(across, down) > 1 and math.isfinite(across * down)
        if is_sound and (image.format == "TIFF" or is_a_fax):
            return down / across
    return 1


def is_tiff(content: object) -> bool:
    return isinstance(content, bytes) and content.startswith(_TIFF_STARTS)


def page_sizes(content: object) -> dict[int, SizeHW]:
    """Returns the size of each page of a TIFF, by its number among the file's pictures."""
    image = open_file(content)
    if image is None:
        return {}
    return {number: _size_hw(image) for number in _seek_each_page(image)}  # each step moves `image` on


def _size_hw(image: Image.Image) -> SizeHW:
    return image.height, image.width


def seek_only_page(switches: Switches, image: Image.Image) -> int:
    """Moves a TIFF to its one page, and returns that picture's number. Raises SeveralPages."""
    pages = list(_seek_each_page(image)) or [0]
    if len(pages) > 1:
        switches.count_fast("tiff_pages")
        raise SeveralPages(
            f"it is a TIFF with {len(pages)} pages, and the prompt has no room for them. "
            "Send each page as an image of its own"
        )
    image.seek(pages[0])
    return pages[0]


def _seek_each_page(image: Image.Image) -> Iterator[int]:
    """Yields the number of each picture that is no thumbnail or mask, while `image` stands at it."""
    first_size = None
    is_a_document = False
    pictures = islice(ImageSequence.Iterator(image), 2 * MOST_PAGES + 2)  # each page may have a thumbnail
    try:
        for number, picture in enumerate(pictures):
            tags = cast(TiffImagePlugin.TiffImageFile, picture).tag_v2
            flags = tags.get(ExifTags.Base.NewSubfileType, 0)
            if flags & _THUMBNAIL_OR_MASK:
                continue
            is_marked_as_page = bool(flags & _ONE_OF_SEVERAL_PAGES) or ExifTags.Base.PageNumber in tags
            if first_size and not is_marked_as_page and _looks_like_thumbnail(picture.size, first_size):
                continue
            is_a_document = is_marked_as_page or first_size is not None
            first_size = first_size or picture.size
            yield number
    except (OSError, SyntaxError, TypeError, ValueError, KeyError):
        # After a photo, an entry that Pillow cannot read may be an editor's own data.
        if is_a_document:
            raise UnusableImage("it is a TIFF whose later pages are damaged or cut short") from None


def _looks_like_thumbnail(size: tuple[int, int], page_size: tuple[int, int]) -> bool:
    """Returns whether a picture is a small copy of the page. Not every program flags its thumbnails."""
    is_small = max(size) <= _LARGEST_THUMBNAIL and 2 * size[0] <= page_size[0] + 1
    return is_small and math.isclose(size[0] * page_size[1], size[1] * page_size[0], rel_tol=0.1)


def is_heif(content: object) -> bool:
    if not isinstance(content, bytes):
        return False
    return content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS and b"avif" not in content[:64]


def teach_pillow_heif() -> None:
    """Lets Pillow read HEIC, which SGLang does by itself from 1.0 on."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise UnusableImage(
            "it is a HEIC photo, and the server lacks the package pillow-heif. Send it as a JPEG"
        ) from None
    register_heif_opener()
