import unittest
from pathlib import Path

import soak

from support import run_python
from support.servers import QUICK_BOOT


class TestSoak(unittest.TestCase):
    def test_a_short_soak(self):
        done = run_python(
            Path(soak.__file__), "--family", "glm4v", "--requests", 60, env=QUICK_BOOT, timeout=900
        )
        self.assertIn("hangs and mismatches: 0", done.stdout, done.stdout + done.stderr[-3000:])
        self.assertRegex(done.stdout, "patches used: .*glm4v_layout.*glm_video_stream")

    def test_it_notices_trouble(self):
        good = soak.Reply(200, [[-1.0, -2.0]])
        for bad in (soak.Reply(200, [[-1.0, -2.5]]), soak.Reply(500), soak.Reply("hang")):
            self.assertGreater(soak.difference(bad, good), soak.LOGPROB_LIMIT)
        self.assertGreater(soak.growth([5.0 * n for n in range(100)]), soak.GROWTH_LIMIT_MIB)
