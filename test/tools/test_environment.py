import os
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from sglang_vl_fastpath.testing import environment


class TestEnvironment(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, SGLANG_PLATFORM=""))

    def test_several_commands_may_start_at_once(self):
        def start(_):
            environment.sglang_environment(self.folder)
            return all(path.exists() and path.stat().st_size for path in written)

        with mock.patch("ctypes.util.find_library", return_value=None), ThreadPoolExecutor(4) as pool:
            environment.sglang_environment(self.folder)
            written = list(self.folder.rglob("*"))
            self.assertTrue(any("libavcodec.so" in path.name for path in written))
            self.assertTrue(all(pool.map(start, range(40))))

    def test_an_sglang_without_gpu_kernels_runs_on_the_cpu(self):
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        with (
            mock.patch.object(environment, "has_gpu", return_value=True),
            mock.patch.dict("sys.modules", sgl_kernel=None),
        ):
            env = environment.sglang_environment(self.folder)
        self.assertEqual((env["CUDA_VISIBLE_DEVICES"], env["SGLANG_PLATFORM"]), ("", environment.PLATFORM))
