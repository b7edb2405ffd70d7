"""This process's two engines. The second holds the hooks that report on the first, and enforce `strict`."""

import os

from sglang_vl_fastpath.catalog import RECORDS
from sglang_vl_fastpath.catalog.reports import REPORTS
from sglang_vl_fastpath.common.determinism import why_exact
from sglang_vl_fastpath.patcher.engine import Engine

VERSION = "0.4.0"

_DIGESTS = os.path.join(os.path.dirname(__file__), "digests.json")
patching = Engine(RECORDS, _DIGESTS, why_exact)
reporting = Engine(REPORTS, _DIGESTS, why_exact)
