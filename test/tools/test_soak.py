import unittest

import soak
from sglang_vl_fastpath.testing.families import FAMILIES


class TestSoak(unittest.TestCase):
    """The soak itself takes minutes, and is run by hand."""

    def test_it_sends_every_kind_of_request(self):
        kinds = {soak.make_request(FAMILIES["glm4v"], seed)[0] for seed in range(60)}
        self.assertEqual(kinds, soak.KINDS.keys())

    def test_it_notices_trouble(self):
        good = soak.Reply(200, [[-1.0, -2.0]])
        for bad in (soak.Reply(200, [[-1.0, -2.5]]), soak.Reply(500), soak.Reply("hang")):
            self.assertGreater(soak.difference(bad, good), soak.LOGPROB_LIMIT)
        self.assertGreater(soak.growth([5.0 * n for n in range(100)]), soak.GROWTH_LIMIT_MIB)
