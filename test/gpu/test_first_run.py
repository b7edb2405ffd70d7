"""What a first run on a card meets: `verify` beside a live server, Docker's libraries, and `cuda_vmm`."""

import asyncio
import contextlib
import gc
import os
import weakref
from unittest import mock

import pytest
from parameterized import parameterized

from pretend_gpu.media import NO_NVCUVID
from sglang_vl_fastpath.commands.verify import __main__ as verify
from sglang_vl_fastpath.commands.verify.fix_checks import FIX_CHECKS
from sglang_vl_fastpath.commands.verify.patched import Patched
from sglang_vl_fastpath.processor.video import decode_device
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.samples import mp4_clip
from support import TestCase, needs_gpu, needs_sglang, run_python
from support.cards import IS_PRETEND
from support.faults import serving
from support.work import counting_work


@needs_gpu
@needs_sglang
@pytest.mark.any_card
class TestFirstRun(TestCase):
    @parameterized.expand(["frame_order", "qwen2_video_frames", "trimmed_videos"])
    def test_verify_compares_frames_from_one_decoder(self, fix):
        parts.start_ranks()
        FIX_CHECKS[f"the fix {fix}"](patched := Patched("on"))
        self.assertIn(fix, patched.used)

    def test_verify_takes_a_small_pool_and_gives_it_back(self):
        pools = []

        def check(patched):
            with (
                patched(),
                contextlib.closing(parts.Processor("qwen3_vl", mm_feature_transport="cuda_ipc")) as one,
            ):
                output = asyncio.run(one.process(one.family.prompt(0, 1), [], [mp4_clip(160, 96, 8)]))
                path.deliver(one, output)
                pool = one.sglang.cudaipc_mmfeature_pool.memory_pool
                pools.append(weakref.ref(pool.untyped_storage()))

        parts.start_ranks()
        with mock.patch.dict(os.environ), mock.patch.multiple(verify, CHECKS={"one": check}, FIX_CHECKS={}):
            self.assertEqual(verify.main("on"), 0)
            asked = os.environ["SGLANG_MM_FEATURE_CACHE_MB"]
        gc.collect()
        self.assertEqual((asked, [pool() for pool in pools]), ("64", [None]))
        # SGLang reads that variable on import, which must therefore come later.
        code = "import sys, sglang_vl_fastpath.commands.verify.__main__; print('sglang.srt' in sys.modules)"
        self.assertEqual(run_python("-c", code).stdout.strip(), "False")

    @parameterized.expand([("", "INFO.*decoded on the card"), ("1", "WARNING.*NVIDIA_DRIVER_CAPABILITIES")])
    def test_the_log_says_where_a_video_is_decoded(self, lacks_the_library, expected):
        if lacks_the_library and not IS_PRETEND:
            self.skipTest("needs a pretend GPU, whose driver can be changed")
        decode_device._log.cache_clear()
        self.enterContext(mock.patch.dict(os.environ, {NO_NVCUVID: lacks_the_library}))
        with serving("qwen3_vl", "on") as processor, self.assertLogs("sglang_vl_fastpath") as log:
            processor.prepared(videos=[mp4_clip(160, 96, 8)])
        self.assertRegex("\n".join(log.output), expected)

    def test_the_media_cache_works_under_cuda_vmm(self):
        clip = mp4_clip(160, 96, 8)

        def turns(setting):
            with serving("qwen3_vl", setting, mm_feature_transport="cuda_vmm") as processor:
                first = processor.prepared(videos=[clip])
                with counting_work() as work:
                    second = processor.prepared(videos=[clip])
            for item in (*first["items"], *second["items"]):
                item["feature"] = item["feature"].cpu()
            return [first, second], work["videos opened"]

        (stock, _), (ours, opened) = turns("off"), turns("exact,strict")
        assert_identical(ours, stock)
        self.assertEqual(opened, 0)
