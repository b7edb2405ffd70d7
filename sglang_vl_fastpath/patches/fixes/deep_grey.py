"""Pillow turns 16-bit grey into RGB by clipping, which makes all but the darkest 0.4% of the range white."""

import numpy as np
from PIL import Image

from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.identities import as_corrected


def correct(call: Call, image: Image.Image) -> Image.Image:
    if not image.mode.startswith("I") or not call.patch.cares_about("deep_grey"):
        return image
    values = np.asarray(image)
    # Pillow opens some 16-bit files as 32-bit integers, so there only the values can tell.
    has_16_bits = image.mode != "I" or (values.size and values.min() >= 0 and 255 < values.max() < 1 << 16)
    if not has_16_bits or not call.patch.corrects("deep_grey"):
        return image
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return as_corrected(grey, image, "deep_grey")
