"""What is installed to compare against."""

import functools
import importlib.util

from sglang_vl_fastpath.testing.parts import prepare_imports

STOCK, PLAIN = "stock", "plain torch"


@functools.cache
def has_sglang() -> bool:
    if importlib.util.find_spec("sglang") is None:
        return False
    prepare_imports()
    return True


def has_transformers(module: str = "") -> bool:
    found = importlib.util.find_spec("transformers") is not None
    return found and (not module or importlib.util.find_spec(f"transformers.{module}") is not None)
