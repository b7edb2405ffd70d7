"""The entry points: SGLang's plugin and the command.

Importing the package turns the patches on, or raises for a wrong setting, and SGLang imports every
plugin. So this module stands outside the package.
"""

import os


def activate() -> None:
    setting = os.environ.get("SGLANG_VL_FASTPATH", "").strip().lower()
    if setting in ("", "off", "0", "false"):
        return
    try:
        import sglang_vl_fastpath  # noqa: F401
    except Exception as error:  # SGLang would log it, and start as stock
        raise SystemExit(f"sglang_vl_fastpath refuses to start. {error}") from error


def main() -> int:
    try:
        from sglang_vl_fastpath import commands
    except ValueError as error:
        raise SystemExit(f"sglang-vl-fastpath: {error}") from error
    return commands.main()
