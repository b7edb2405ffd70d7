"""Stock drops the alpha channel, which shows whatever colour the clear pixels happen to have."""

from PIL import Image

from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.identities import as_corrected

_OPAQUE = 255


def correct(call: Call, image: Image.Image) -> Image.Image:
    # GLM's processor chooses a background of its own.
    if call.owner.smart_rgb_conversion or not image.has_transparency_data:
        return image
    if not call.patch.cares_about("clear_background"):
        return image
    colours = image.convert("RGBA")
    alpha = colours.getchannel("A")
    if alpha.getextrema()[0] == _OPAQUE or not call.patch.corrects("clear_background"):
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(colours, mask=alpha)
    return as_corrected(white, image, "clear_background")
