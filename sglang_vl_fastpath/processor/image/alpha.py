"""Lays a transparent image on a background that hides nothing.

Stock drops the alpha channel, which shows whatever colour the clear pixels happen to have.
"""

import numpy as np
from PIL import Image

from sglang_vl_fastpath.processor.hooks import upstream

_OPAQUE = 255
_BACKGROUND_GREYS = (255, 0, 128)  # white comes first, as in qwen-vl-utils
_LEAST_INK_ALPHA = 48  # a pixel with this alpha belongs to a shape
_LEAST_CONTRAST = 24  # a pixel shows if it differs this much from the background
_LEAST_SHAPE_PIXELS = 12  # a smaller shape is no letter, but a leftover of cutting out


def on_a_background(image: Image.Image, stock_chooses_background: bool) -> Image.Image | None:
    """Returns the image in RGB, or None if stock's picture of it will do."""
    if not image.has_transparency_data:
        return None
    if image.mode == "RGBA" and _is_opaque(image):  # as many screenshots are, which then need no copy
        return None
    rgba = image.convert("RGBA")
    if _is_opaque(rgba) or (stock_chooses_background and not _stocks_background_hides(rgba)):
        return None
    alpha = rgba.getchannel("A")
    is_ink = np.asarray(alpha) >= _LEAST_INK_ALPHA
    candidates = []
    for grey in _BACKGROUND_GREYS:
        page = Image.new("RGB", rgba.size, (grey, grey, grey))
        page.paste(rgba, mask=alpha)
        hidden = _hidden_pixels(page, is_ink, grey)
        if hidden == 0:
            return page
        candidates.append((hidden, page))
    _, least_hiding = min(candidates, key=lambda candidate: candidate[0])
    return least_hiding


def _is_opaque(rgba: Image.Image) -> bool:
    least_alpha, _ = rgba.getchannel("A").getextrema()
    return least_alpha == _OPAQUE


def _stocks_background_hides(rgba: Image.Image) -> bool:
    """Returns whether a shape vanishes on the background that stock chooses for GLM, from the
    border alone.
    """
    rgba.info = {}  # with its tags, SGLang 0.5 would turn the page
    page = upstream.loaders().smart_to_rgb(rgba)
    alpha = np.asarray(rgba.getchannel("A"))
    if alpha.min() > 0:
        return False
    row, column = divmod(int(alpha.argmin()), rgba.width)
    grey = page.getpixel((column, row))[0]
    return _hidden_pixels(page, alpha >= _LEAST_INK_ALPHA, grey) > 0


def _hidden_pixels(page: Image.Image, is_ink: np.ndarray, grey: int) -> int:
    """Returns the pixels of the shapes of which nothing shows.

    A white box with text on it is no such shape.
    """
    from scipy import ndimage  # SGLang depends on SciPy

    differs = [255 * (abs(value - grey) >= _LEAST_CONTRAST) for value in range(256)]
    shows = np.asarray(page.point(differs * 3).convert("L")) > 0
    if not (is_ink & ~shows).any():
        return 0
    shapes, _ = ndimage.label(is_ink, structure=np.ones((3, 3)))
    sizes = np.bincount(shapes[is_ink])
    sizes[shapes[is_ink & shows]] = 0
    return int(sizes[sizes >= _LEAST_SHAPE_PIXELS].sum())
