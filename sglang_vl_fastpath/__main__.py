import sys

from sglang_vl_fastpath.cli import main

sys.exit(main())
