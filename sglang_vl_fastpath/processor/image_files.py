"""What an image file says beside its pixels: its orientation, the shape of a pixel, and its pages."""

import contextlib
import io
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageSequence

from sglang_vl_fastpath.processor.form import Sides
from sglang_vl_fastpath.processor.reading import UnusableImage
from sglang_vl_fastpath.processor.switches import Switches

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_LARGEST_THUMBNAIL = 320  # pixels along a side
MOST_PAGES = 1000
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # how one starts
_IS_NO_PAGE, _IS_A_PAGE = 0b101, 0b10  # TIFF's flags for a thumbnail or a mask, and for one page of several
_FAX_DOTS, _FAX_LINES = (200, 203, 204), (98, 100, 196, 391, 392, 400)  # in an inch


class Header(NamedTuple):
    orientation: int = 1  # EXIF's
    pixel_shape: float = 1  # its width over its height, as it is stored


def opened(content: object) -> Image.Image | None:
    """Without decoding it. None for a file that Pillow cannot read, of which SGLang's loader will say so."""
    with contextlib.suppress(Exception):
        return Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content  # type: ignore[return-value]
    return None


def header_of(image: Image.Image | None) -> Header:
    return Header(orientation_of(image), _pixel_shape(image)) if image else Header()


def orientation_of(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # Pillow raises all kinds on a damaged block of tags
        # PngImageFile's own `getexif` would decode the image.
        found: Any = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(found) if found in range(2, 9) else 1
    return 1


def _pixel_shape(image: Image.Image) -> float:
    """Viewers follow the resolution of a TIFF. In other files it is often junk, so only a fax's counts."""
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or ())
        is_a_fax = round(across) in _FAX_DOTS and round(down) in _FAX_LINES
        if min(across, down) > 1 and math.isfinite(across * down) and (image.format == "TIFF" or is_a_fax):
            return down / across
    return 1


class SeveralPages(UnusableImage):
    """Where only one picture fits."""


def pages_of(content: object) -> dict[int, Sides]:
    """Each page's number among the pictures of a TIFF, with its size. Any other file has none."""
    if not (isinstance(content, bytes) and content.startswith(TIFF) and (image := opened(content))):
        return {}
    return dict.fromkeys(_pages(image), (image.height, image.width))


def only_page(switches: Switches, image: Image.Image) -> int:
    """Its number among the pictures of a TIFF."""
    pages = list(_pages(image))
    image.seek(page := pages[0] if pages else 0)
    if len(pages) > 1:
        switches.count(["tiff_pages"])
        raise SeveralPages(f"it is a TIFF with {len(pages)} pages. Send each page as an image of its own")
    return page


def _pages(image: Any) -> Iterator[int]:
    first = None
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError, KeyError):  # a damaged later entry
        for number, one in enumerate(islice(ImageSequence.Iterator(image), 2 * MOST_PAGES + 2)):
            flags = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0)
            is_marked = flags & _IS_A_PAGE or ExifTags.Base.PageNumber in image.tag_v2
            if not flags & _IS_NO_PAGE and (is_marked or not (first and _is_a_miniature(one.size, first))):
                first = first or one.size
                yield number


def _is_a_miniature(size: tuple[int, int], of: tuple[int, int]) -> bool:
    """Not every program flags its thumbnails."""
    is_small = max(size) <= _LARGEST_THUMBNAIL and 2 * size[0] <= of[0] + 1
    return is_small and math.isclose(size[0] * of[1], size[1] * of[0], rel_tol=0.1)


def is_heif(content: object) -> bool:
    is_boxed = isinstance(content, bytes) and content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS
    return is_boxed and b"avif" not in content[:64]  # type: ignore[index]


def teach_pillow_heif() -> None:
    """SGLang does this by itself from 1.0 on."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise UnusableImage(
            "it is a HEIC photo, and the server lacks the package pillow-heif. Send it as a JPEG"
        ) from None
    register_heif_opener()
