"""This process's two engines. The second holds the hooks that report on the first, and enforce `strict`."""

import os

from sglang_vl_fastpath.patcher.engine import Engine
from sglang_vl_fastpath.patches import RECORDS
from sglang_vl_fastpath.patches.determinism import why_exact
from sglang_vl_fastpath.patches.reporting.records import REPORTS

VERSION = "0.2.0"

_DIGESTS = os.path.join(os.path.dirname(__file__), "digests.json")
patching = Engine(RECORDS, _DIGESTS, why_exact)
reporting = Engine(REPORTS, _DIGESTS, why_exact)
