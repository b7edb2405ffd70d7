"""SGLang's plugin entry point.

SGLang imports every entry point, and importing the package turns the patches on. So this module
stands outside the package and reads the setting first.
"""

import os


def activate() -> None:
    if os.environ.get("SGLANG_VL_FASTPATH", "").strip().lower() not in ("", "off", "0", "false"):
        import sglang_vl_fastpath  # noqa: F401
