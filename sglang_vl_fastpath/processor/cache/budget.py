"""How many bytes a server's cache may hold. The package reads it on import, so it loads no torch."""

import os

VARIABLE = "SGLANG_VL_FASTPATH_CACHE_MB"
_DEFAULT = 4 << 30


def asked_for() -> int | None:
    text = os.environ.get(VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{VARIABLE} must be a whole number of MiB, or 0 for no cache, and not {text!r}.")
    return int(text) << 20 if text else None


def why_off() -> str | None:
    return f"{VARIABLE} is 0" if asked_for() == 0 else None


def budget(shared_memory: int, memory_limit: int) -> int:
    asked = asked_for()
    return min(_DEFAULT, shared_memory // 4, memory_limit // 10) if asked is None else asked
