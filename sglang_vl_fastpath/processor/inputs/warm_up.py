"""Recognises SGLang's own requests, which are never refused and count as no fault."""

import base64
import sys

_MODULES = ("sglang.srt.entrypoints.http_server", "sglang.srt.disaggregation.encoder.runtime")
_MOST_BYTES = 1000  # more than SGLang's image has


def is_warm_up(image: object) -> bool:
    """Returns whether this is the image with which SGLang tries a starting server or an encoder's health."""
    if isinstance(image, bytes):
        image = base64.b64encode(image[:_MOST_BYTES]).decode()
    sglangs_images = [getattr(sys.modules.get(name), "MINIMUM_PNG_PICTURE_BASE64", None) for name in _MODULES]
    return isinstance(image, str) and image.endswith(tuple(filter(None, sglangs_images)))
