"""tools/test puts this on the path of every process. Collecting garbage is a sixth of SGLang's import."""

import gc

gc.set_threshold(200_000)
