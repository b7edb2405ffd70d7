import sys

from sglang_vl_fastpath.commands import main

sys.exit(main())
