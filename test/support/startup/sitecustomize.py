"""tools/test puts this on the path of every process."""

import gc
import os
import sys

gc.set_threshold(200_000)  # collecting garbage is a sixth of SGLang's import

if card := os.environ.get("PRETEND_GPU"):
    sys.path.append(os.path.abspath(f"{__file__}/../../.."))
    import pretend_gpu

    pretend_gpu.install(card)
