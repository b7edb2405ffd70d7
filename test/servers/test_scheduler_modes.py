"""The scheduler's patches under the overlap scheduler, which a GPU server runs."""

from support.servers import ServerTestCase, ask_all, booted, server_for

FAMILY = "qwen2_5_vl"
OVERLAP = """
import sys
sys.argv.remove("--disable-overlap-schedule")
"""


class TestModes(ServerTestCase):
    def test_the_overlap_scheduler(self):
        with booted(*(server_for(FAMILY, setting, prelude=OVERLAP) for setting in ("off", "exact"))) as (
            stock,
            ours,
        ):
            self.assertRegex(ours.log(), r"disable_overlap_schedule\W+False")
            self.assert_agree(ask_all(ours, FAMILY), ask_all(stock, FAMILY), "exact")
            self.assert_used(ours, FAMILY, "exact")
