"""Stock drops the alpha channel, which shows whatever colour the clear pixels happen to have."""

import base64
import sys

import numpy as np
from PIL import Image

from sglang_vl_fastpath.processor import upstream

_OPAQUE = 255
_WARMING_UP = ("sglang.srt.entrypoints.http_server", "sglang.srt.disaggregation.encoder.runtime")
_WARM_UP_BYTES = 1000  # more than that image has
_GREYS = (255, 0, 128)  # of the background: white, as in qwen-vl-utils, unless that hides something
_INK = 48  # the least alpha of a pixel that belongs to a shape
_CONTRAST = 24  # the least difference from the background at which a pixel shows
_SPECK = 12  # pixels. A smaller shape is no letter, but a leftover of cutting out


def laid_on_a_page(image: Image.Image, stock_chooses_one: bool) -> Image.Image | None:
    """None if stock's picture of it will do."""
    if not image.has_transparency_data:
        return None
    if image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == _OPAQUE:  # as many screenshots are
        return None
    colours = image.convert("RGBA")
    if colours.getchannel("A").getextrema()[0] == _OPAQUE:
        return None
    return None if stock_chooses_one and not _stocks_background_hides(colours) else _on_a_background(colours)


def _stocks_background_hides(colours: Image.Image) -> bool:
    """For GLM, stock chooses a background of its own, from the picture's border alone."""
    colours.info = {}  # or SGLang 0.5 would turn the page by its EXIF tag
    page, alpha = upstream.loaders().smart_to_rgb(colours), np.asarray(colours.getchannel("A"))
    row, column = divmod(int(alpha.argmin()), colours.width)
    return alpha.min() == 0 and _hidden(page, alpha >= _INK, page.getpixel((column, row))[0]) > 0


def _on_a_background(colours: Image.Image) -> Image.Image:
    alpha, tried = colours.getchannel("A"), []
    for grey in _GREYS:
        page = Image.new("RGB", colours.size, (grey,) * 3)
        page.paste(colours, mask=alpha)
        tried.append((_hidden(page, np.asarray(alpha) >= _INK, grey), page))
        if not tried[-1][0]:
            break
    return min(tried, key=lambda one: one[0])[1]


def _hidden(page: Image.Image, ink: np.ndarray, grey: int) -> int:
    """The pixels of the shapes of which nothing shows. A white card with text on it is no such shape."""
    from scipy import ndimage  # which SGLang brings

    differs = [255 * (abs(value - grey) >= _CONTRAST) for value in range(256)]
    shows = np.asarray(page.point(differs * 3).convert("L")) > 0
    if not (ink & ~shows).any():
        return 0
    shapes, _ = ndimage.label(ink, structure=np.ones((3, 3)))
    sizes = np.bincount(shapes[ink])
    sizes[shapes[ink & shows]] = 0
    return int(sizes[sizes >= _SPECK].sum())


def is_warm_up(image: object) -> bool:
    """SGLang tries a starting server, and later an encoder's health, with a small transparent image."""
    pictures = [getattr(sys.modules.get(name), "MINIMUM_PNG_PICTURE_BASE64", None) for name in _WARMING_UP]
    text = base64.b64encode(image[:_WARM_UP_BYTES]).decode() if isinstance(image, bytes) else image
    return isinstance(text, str) and text.endswith(tuple(filter(None, pictures)))
