"""Reads base64 as browsers and encoders write it. SGLang takes only the strictest form."""

import re
from urllib.parse import unquote

MOST_FRAMES = 768  # in a list of frames. No more are sampled from a file

# A recorder's type has a comma of its own, as in `video/webm;codecs=vp8,opus`.
_HEAD = re.compile(r"\s*data:(.{0,200}?); *base64 *,", re.IGNORECASE)
_STRICT = re.compile(r"[A-Za-z0-9+/]*+={0,2}")
_JPEG_START = "/9j/"  # a JPEG starts so in base64, which SGLang may take for a path


def tidied(url: object) -> str | None:
    """Returns the same bytes as a strict data URL, or None if the URL is strict already or is no base64."""
    if not isinstance(url, str):
        return None
    head = _HEAD.match(url)
    if not head and url.startswith("/") and not url.startswith(_JPEG_START):
        return None
    payload = url[head.end() :] if head else url
    digits = "".join(unquote(payload).split()).rstrip("=")
    strict = digits + "=" * (-len(digits) % 4)
    if not digits or len(digits) % 4 == 1 or not _STRICT.fullmatch(strict):
        return None
    if head:
        has_a_plain_start = url.startswith("data:") and "," not in head[1]
    else:
        has_a_plain_start = not url.startswith("/")
    if has_a_plain_start and strict == payload:
        return None
    return f"data:;base64,{strict}"


def jpeg_frames(url: object) -> list[str] | None:
    """Returns the frames of `data:video/jpeg;base64,A,B,C`, which is vLLM's form.

    Any other URL gives None.
    """
    head = _HEAD.match(url) if isinstance(url, str) else None
    if not head or head[1].partition(";")[0].strip().lower() != "video/jpeg":
        return None
    frames = head.string[head.end() :].split(",", MOST_FRAMES)
    if len(frames) == 1:
        return None
    return [f"data:image/jpeg;base64,{frame}" for frame in frames]
