"""Which images are not worth keeping: a miss costs more than a later hit would save."""

import io

from PIL import JpegImagePlugin, PngImagePlugin

_FEWEST_PIXELS = 100 * 100
_MOST_BYTES = 4 * _FEWEST_PIXELS  # that such an image's file usually has
_READERS = {b"\xff\xd8": JpegImagePlugin.JpegImageFile, b"\x89P": PngImagePlugin.PngImageFile}


def is_tiny(content: bytes) -> bool:
    """Reads only the header."""
    if len(content) > _MOST_BYTES or (reader := _READERS.get(content[:2])) is None:
        return False
    try:
        width, height = reader(io.BytesIO(content)).size
    except Exception:  # SGLang's own decoding will say what is wrong
        return False
    return has_few_pixels(height, width)


def has_few_pixels(height: int, width: int) -> bool:
    return height * width < _FEWEST_PIXELS
