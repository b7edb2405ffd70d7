"""The same as `sglang-vl-fastpath bench`. See docs/benchmarks.md."""

import os
import sys

os.environ["SGLANG_VL_FASTPATH"] = "off"  # each side sets its own

from sglang_vl_fastpath import commands

if __name__ == "__main__":
    sys.exit(commands.main(["bench", *sys.argv[1:]]))
