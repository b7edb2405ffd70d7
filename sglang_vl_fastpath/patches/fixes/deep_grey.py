"""Pillow turns 16-bit grey into RGB by clipping, which makes all but the darkest 0.4% of the range white."""

import numpy as np
from PIL import Image

from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.fixes.identities import as_corrected

_DEPTHS = (
    10,
    12,
    16,
)  # that cameras and scanners store in a 16-bit file, which does not say how many it uses


def correct(call: Call, image: Image.Image) -> Image.Image:
    if not image.mode.startswith("I") or not call.patch.cares_about("deep_grey"):
        return image
    values = np.asarray(image)
    bits = int(values.max()).bit_length() if values.size and values.min() >= 0 else 0
    if not 8 < bits <= _DEPTHS[-1] or not call.patch.corrects("deep_grey"):  # stock clips nothing in 8 bits
        return image
    depth = next(depth for depth in _DEPTHS if depth >= bits)
    grey = Image.fromarray((values >> depth - 8).astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return as_corrected(grey, image, "deep_grey")
