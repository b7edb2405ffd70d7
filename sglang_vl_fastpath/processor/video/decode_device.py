"""Says where videos are really decoded.

Without NVIDIA's library, torchcodec uses the CPU and does not say so.
"""

import ctypes
import functools

from sglang_vl_fastpath.telemetry.log import logger

_LIBRARY_IS_MISSING = (
    "on the CPU, because libnvcuvid.so.1 cannot be loaded. "
    "In Docker, add `video` to NVIDIA_DRIVER_CAPABILITIES"
)


def on_this_machine() -> str:
    """Returns where a Qwen model's videos would be decoded. This loads no torch."""
    if not _can_load("libcuda.so.1"):
        return "on the CPU, since there is no NVIDIA driver"
    return "on the card, if it knows their codec" if _can_load("libnvcuvid.so.1") else _LIBRARY_IS_MISSING


def log_once(decoder: object, is_meant_for_gpu: bool) -> None:
    """Logs where torchcodec decodes a clip that it has opened, once for each answer."""
    fallback = getattr(decoder, "cpu_fallback", None)
    if not is_meant_for_gpu:
        _log("on the CPU")
    elif not fallback:
        _log("on the card")
    elif "NVcuvid" in str(fallback):
        _log(_LIBRARY_IS_MISSING)
    else:
        _log("on the CPU, since the card does not know its codec")


@functools.cache
def _log(answer: str) -> None:
    log = logger.warning if answer == _LIBRARY_IS_MISSING else logger.info
    log("a video is decoded %s.", answer)


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
