"""Where videos are really decoded. Without NVIDIA's library, torchcodec uses the CPU and does not say so."""

import ctypes
import functools
from typing import Any

from sglang_vl_fastpath.patcher.log import logger

_LACKING = (
    "on the CPU, because libnvcuvid.so.1 cannot be loaded. "
    "In Docker, add `video` to NVIDIA_DRIVER_CAPABILITIES"
)


def on_this_machine() -> str:
    """For a Qwen model. This loads no torch."""
    if not _loads("libcuda.so.1"):
        return "on the CPU, since there is no NVIDIA driver"
    return "on the card, if it knows their codec" if _loads("libnvcuvid.so.1") else _LACKING


def note(decoder: Any, is_meant_for_the_card: bool) -> None:
    """Logs each place once, from what torchcodec says of a clip that it has opened."""
    fallback = getattr(decoder, "cpu_fallback", None)
    if not is_meant_for_the_card:
        _say("on the CPU")
    elif not fallback:
        _say("on the card")
    else:
        _say(_LACKING if "NVcuvid" in str(fallback) else "on the CPU, since the card does not know its codec")


@functools.cache
def _say(place: str) -> None:
    (logger.warning if place == _LACKING else logger.info)("a video is decoded %s.", place)


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
