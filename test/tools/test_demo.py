import unittest
from pathlib import Path

from support import run_python


class TestDemo(unittest.TestCase):
    def test_a_count_for_each_gain(self):
        done = run_python(Path(__file__).parents[2] / "tools/demo.py")
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])
        for line in ("2 -> 1 passes", "120 -> 0 frames", r"\d+ -> \d+ waits", "16 of 16 tokens"):
            self.assertRegex(done.stdout, line)
