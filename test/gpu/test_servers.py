"""Real servers on a real GPU. The pretend one has no stand-ins for the language model's kernels."""

import unittest

from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.server import Server, generated_model_flags
from support import needs_gpu, needs_sglang
from support.cards import IS_PRETEND, documented_patches, this_card
from support.servers import ServerTestCase, ask_all, booted


@needs_gpu
@needs_sglang
@unittest.skipIf(IS_PRETEND, "needs a real GPU")
class TestServers(ServerTestCase):
    def test_stock_exact_and_on(self):
        family = "qwen3_vl"  # the one whose transport and caches differ by card
        model, flags = parts.checkpoint(family), generated_model_flags()
        settings = ("off", "exact", "on,-fixes,+triton,+tower_graph,strict", "on,-fixes")
        with booted(*(Server(model, setting, flags) for setting in settings)) as (stock, *ours):
            expected = ask_all(stock, family)
            for server in ours:
                self.assert_agree(ask_all(server, family), expected, server.setting)
            self.assertLessEqual({"triton", "tower_graph"}, set().union(*ours[1].patches("using").values()))
            used = set().union(*ours[-1].patches("using").values())
        for kind in ("images", "video"):
            self.assertLessEqual(documented_patches(this_card(), family, kind), used)
