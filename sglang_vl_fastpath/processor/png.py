"""Decodes a plain, sound PNG with libspng, through imagecodecs. Pillow judges and decodes every other one."""

import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import Image

from sglang_vl_fastpath.processor.image_files import orientation_of

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_DEPTH, _INTERLACING = 24, 28  # the places of these bytes in the file


def why_unusable() -> str | None:
    """A trial, which also loads the library before the first request."""
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    try:
        return None if np.array_equal(_decode(file.getvalue()), pixels) else "imagecodecs gives other pixels"
    except Exception as error:  # as when it was built for another NumPy
        return f"imagecodecs does not work ({error})"


def pixels_of(content: bytes, opened: Image.Image | None = None) -> np.ndarray | None:
    """As (height, width, 3 or 4). None for a file that is not plain, or that either library objects to."""
    try:
        image = opened or Image.open(io.BytesIO(content))  # which refuses a decompression bomb
        is_plain = image.mode in ("RGB", "RGBA") and (content[_DEPTH], content[_INTERLACING]) == (8, 0)
        is_as_stored = orientation_of(image) == 1 and "transparency" not in image.info
        return _decode(content) if is_plain and is_as_stored and ends_with_its_pixels(content) else None
    except Exception:
        return None


def _decode(content: bytes) -> np.ndarray:
    from imagecodecs import spng_decode

    return spng_decode(content)


def ends_with_its_pixels(content: bytes) -> bool:
    """Pillow reads the chunks that follow them, which may turn the picture or be refused."""
    try:
        kinds = list(_chunks(content))
    except struct.error:  # the file is cut short
        return False
    if {b"acTL", b"fcTL", b"fdAT"}.intersection(kinds):  # those of an animation
        return False
    return (
        kinds.count(b"IHDR") == 1
        and b"IDAT" in kinds
        and kinds[-1] == b"IEND"
        and {*kinds[kinds.index(b"IDAT") : -1]} == {b"IDAT"}
    )


def _chunks(content: bytes) -> Iterator[bytes]:
    at = len(SIGNATURE)
    while at < len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        yield kind
        at += length + 12
