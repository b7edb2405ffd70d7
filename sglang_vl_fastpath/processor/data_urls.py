"""Base64 as browsers and encoders write it. SGLang takes only the strictest form."""

import re
from urllib.parse import unquote

# A recorder's type has a comma of its own, as in `video/webm;codecs=vp8,opus`.
_HEAD = re.compile(r"\s*data:(.{0,200}?); *base64 *,", re.IGNORECASE)
_STRICT = re.compile(r"[A-Za-z0-9+/]*+={0,2}")
_JPEG = "/9j/"  # how one starts in base64, which SGLang may take for a path


def tidied(url: object) -> str | None:
    """The same bytes as a strict data URL. None if it is strict already, or is no base64."""
    if not isinstance(url, str):
        return None
    head = _HEAD.match(url)
    if not head and url.startswith("/") and not url.startswith(_JPEG):
        return None
    given = url[head.end() :] if head else url
    text = "".join(unquote(given).split()).rstrip("=")
    if not text or len(text) % 4 == 1 or not _STRICT.fullmatch(text := text + "=" * (-len(text) % 4)):
        return None
    is_plain = url.startswith("data:") and "," not in head[1] if head else not url.startswith("/")
    return None if is_plain and text == given else f"data:;base64,{text}"


def jpeg_frames(url: object, most: int) -> list[str] | None:
    """The frames of `data:video/jpeg;base64,A,B,C`, in which form vLLM takes a video."""
    head = _HEAD.match(url) if isinstance(url, str) else None
    if (
        not head
        or head[1].partition(";")[0].strip().lower() != "video/jpeg"
        or head.string.find(",", head.end()) < 0
    ):
        return None
    return [f"data:image/jpeg;base64,{one}" for one in head.string[head.end() :].split(",", most)]
