"""The entry points: SGLang's plugin and the command.

Importing the package turns the patches on, or raises for a wrong setting, and SGLang imports every
plugin. So this module stands outside the package.
"""

import difflib
import os
import re


def activate() -> None:
    setting = os.environ.get("SGLANG_VL_FASTPATH", "").strip().lower()
    if setting in ("", "off", "0", "false"):
        return
    try:
        import sglang_vl_fastpath  # noqa: F401
    except Exception as error:
        # SGLang would log an Exception and start as stock. The typo may be in this very word.
        if difflib.get_close_matches("strict", re.findall(r"[a-z_]+", setting), cutoff=0.8):
            raise SystemExit(f"sglang_vl_fastpath: strict refuses to start. {error}") from error
        raise


def main() -> int:
    try:
        from sglang_vl_fastpath import commands
    except ValueError as error:
        raise SystemExit(f"sglang-vl-fastpath: {error}") from error
    return commands.main()
