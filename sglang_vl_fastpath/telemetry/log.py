"""The package's log. It has its own handler, since patches are applied before SGLang sets up logging."""

import logging

logger = logging.getLogger("sglang_vl_fastpath")
if not logger.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("%(name)s[pid %(process)d] %(levelname)s: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
