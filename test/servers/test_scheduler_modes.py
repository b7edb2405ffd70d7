"""The scheduler's patches as a GPU server runs them: with the overlap scheduler, and with torch.compile."""

import pytest

from sglang_vl_fastpath.testing.server import STOCK
from support.servers import OVERLAP, ServerTestCase, ask_all, booted, server_for

FAMILY = "qwen2_5_vl"


class TestModes(ServerTestCase):
    def test_the_overlap_scheduler(self):
        with booted(*(server_for(FAMILY, setting, prelude=OVERLAP) for setting in ("off", "exact"))) as (
            stock,
            ours,
        ):
            self.assertRegex(ours.log(), r"disable_overlap_schedule\W+False")
            self.assert_agree(ask_all(ours, FAMILY), ask_all(stock, FAMILY), "exact")
            self.assert_used(ours, FAMILY, "exact")

    @pytest.mark.rare
    def test_with_compilation_on_no_request_waits_for_the_compiler(self):
        """With four heads, a head is as wide as the warm-up image has patches."""
        flags = ("--json-model-override-args", '{"vision_config": {"num_heads": 4}}')
        env = {"TORCHDYNAMO_DISABLE": "0", "TORCH_LOGS": "recompiles,dynamo"}
        with server_for(FAMILY, "exact", *flags, env=env, command=STOCK) as server:
            at_the_start = server.log()
            self.assertIn("using warm_up", at_the_start)
            self.assertIn("start tracing apply_rotary_pos_emb_native", at_the_start)
            ask_all(server, FAMILY)
            self.assertNotIn("apply_rotary_pos_emb_native", server.log()[len(at_the_start) :])
