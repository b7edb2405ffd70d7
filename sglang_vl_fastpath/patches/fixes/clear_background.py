"""Stock drops the alpha channel, which shows whatever colour the clear pixels happen to have."""

import sys

from PIL import Image

from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.identities import as_corrected

_OPAQUE = 255
_WARMING_UP = ("sglang.srt.entrypoints.http_server", "sglang.srt.disaggregation.encoder.runtime")


def correct(call: Call, image: Image.Image) -> Image.Image:
    # GLM's processor chooses a background of its own.
    if call.owner.smart_rgb_conversion or not image.has_transparency_data:
        return image
    if not call.patch.cares_about("clear_background"):
        return image
    colours = image.convert("RGBA")
    alpha = colours.getchannel("A")
    if alpha.getextrema()[0] == _OPAQUE:
        return image
    is_warm_up = _is_warm_up(call)  # which is no user's request, and so is neither counted nor logged
    if not (call.patch.sibling if is_warm_up else call.patch.corrects)("clear_background"):
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(colours, mask=alpha)
    return as_corrected(white, image, "clear_background")


def _is_warm_up(call: Call) -> bool:
    """SGLang tries a starting server, and later an encoder's health, with a small transparent image."""
    pictures = [getattr(sys.modules.get(name), "MINIMUM_PNG_PICTURE_BASE64", None) for name in _WARMING_UP]
    urls = [getattr(one, "url", one) for one in call.media["image"]]
    return all(isinstance(url, str) and url.endswith(tuple(filter(None, pictures))) for url in urls)
