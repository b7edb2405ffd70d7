"""Decodes a plain, sound PNG with libspng, through imagecodecs. Pillow judges and decodes every other one."""

import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import Image

from sglang_vl_fastpath.processor.image.metadata import orientation_of
from sglang_vl_fastpath.processor.switches import Switches

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_DEPTH_OFFSET = 24
_INTERLACING_OFFSET = 28
_ANIMATION_CHUNKS = {b"acTL", b"fcTL", b"fdAT"}


def try_decoder(switches: Switches) -> None:
    """Disables `png_decoder` unless the library works. This also loads it before the first request."""
    if "png_decoder" not in switches:
        return
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    try:
        if np.array_equal(_decode(file.getvalue()), pixels):
            return
        reason = "imagecodecs gives other pixels"
    except Exception as error:  # as when it was built for another NumPy
        reason = f"imagecodecs does not work ({error})"
    switches.patches["png_decoder"].disable(reason, fatal=False)


def decode_if_plain(switches: Switches, content: object, file: Image.Image | None) -> np.ndarray | None:
    """Returns `decode_plain`'s result if the patch is on and the image is a PNG, and counts the call."""
    if not ("png_decoder" in switches and isinstance(content, bytes) and content.startswith(_SIGNATURE)):
        return None
    patch = switches.patches["png_decoder"]
    pixels = None if patch.idle else decode_plain(content, file)
    if pixels is None:
        patch.count_fallback()
    else:
        patch.count_fast()
    return pixels


def decode_plain(content: bytes, file: Image.Image | None = None) -> np.ndarray | None:
    """Returns (height, width, 3 or 4), or None for a file that is not plain or that either library objects
    to.
    """
    try:
        image = file or Image.open(io.BytesIO(content))  # Pillow refuses a decompression bomb here
        is_8_bit_colour = image.mode in ("RGB", "RGBA") and content[_DEPTH_OFFSET] == 8
        is_as_stored = orientation_of(image) == 1 and "transparency" not in image.info
        if (
            is_8_bit_colour
            and is_as_stored
            and not content[_INTERLACING_OFFSET]
            and ends_with_pixels(content)
        ):
            return _decode(content)
    except Exception:
        return None
    return None


def _decode(content: bytes) -> np.ndarray:
    from imagecodecs import spng_decode

    return spng_decode(content)


def ends_with_pixels(content: bytes) -> bool:
    """Returns whether nothing follows the pixels. Pillow reads later chunks, which may turn the picture."""
    try:
        chunks = list(_chunk_types(content))
    except struct.error:  # the file is cut short
        return False
    if _ANIMATION_CHUNKS.intersection(chunks) or chunks.count(b"IHDR") != 1 or b"IDAT" not in chunks:
        return False
    *from_the_pixels_on, last = chunks[chunks.index(b"IDAT") :]
    return last == b"IEND" and set(from_the_pixels_on) == {b"IDAT"}


def _chunk_types(content: bytes) -> Iterator[bytes]:
    offset = len(_SIGNATURE)
    while offset < len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        yield chunk_type
        offset += length + 12
