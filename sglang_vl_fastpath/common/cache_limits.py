"""How large the caches may be, and how long they keep an item. The package reads this on import."""

import os

MEDIA = "SGLANG_VL_FASTPATH_CACHE_MB"
EMBEDDINGS = "SGLANG_VL_FASTPATH_EMBEDDING_MB"
LIFETIME = "SGLANG_VL_FASTPATH_CACHE_SECONDS"
# Of the media's budget, for items that have come again. New ones need the rest, to be there when they return.
PROVEN_SHARE = 0.8
_USUAL_MEDIA, _USUAL_EMBEDDINGS, _USUAL_LIFETIME = 4 << 30, 16 << 30, 3600


def _number(variable: str, meaning: str, least: int = 0) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise ValueError(f"{variable} must be a whole number of {meaning}, and not {text!r}.")
    return int(text) if text else None


def _bytes(variable: str) -> int | None:
    megabytes = _number(variable, "MiB, or 0 for no cache")
    return megabytes and megabytes << 20


def why_off(variable: str) -> str | None:
    """Raises ValueError if a variable is wrong."""
    lifetime()
    return f"{variable} is 0" if _bytes(variable) == 0 else None


def lifetime() -> int:
    """The seconds after its last use at which an item goes."""
    return _number(LIFETIME, "seconds from 1 on", least=1) or _USUAL_LIFETIME


def media_budget(shared_memory: int, memory_limit: int) -> int:
    asked = _bytes(MEDIA)
    return min(_USUAL_MEDIA, shared_memory // 4, memory_limit // 10) if asked is None else asked


def embedding_budget(memory_limit: int) -> int:
    asked = _bytes(EMBEDDINGS)
    return min(_USUAL_EMBEDDINGS, memory_limit // 16) if asked is None else asked
