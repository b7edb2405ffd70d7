"""Early prefill and skipped frames on a GPU, real or pretend, with the transport that SGLang picks there."""

import asyncio
import threading
from unittest import mock

import pytest
from parameterized import parameterized

from sglang_vl_fastpath.processor.video import decode
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, distance
from sglang_vl_fastpath.testing.local_scheduler import LocalScheduler
from support import TestCase, cuda_ipc, needs_gpu, needs_sglang
from support.cards import this_card
from support.early import long_clip
from support.faults import serving
from support.fixes import features
from support.prefill import SPANNING


def scheduler_of(processor):
    from sglang.srt.managers import mm_schedule

    mm_schedule.init_mm_embedding_cache(1 << 30)  # which must not take a video's start for the whole
    return LocalScheduler(processor, path.build_model(processor))


def request(processor):
    return processor.process(processor.family.prompt(videos=1), videos=[long_clip()])


@needs_gpu
@needs_sglang
@pytest.mark.any_card
class TestEarlyPrefill(TestCase):
    @parameterized.expand(sorted({"qwen2_5_vl", "qwen3_vl"} - SPANNING))
    def test_the_start_is_embedded_before_the_end_is_decoded(self, family):
        with serving(family, "on,-early_prefill") as processor:
            whole = scheduler_of(processor)
            whole.take(asyncio.run(request(processor)))

        may_go_on = threading.Event()
        decode_next = decode.StretchDecoder.decode_next

        def held(decoder):
            if len(decoder._remaining) == 1:
                self.assertTrue(may_go_on.wait(120))
            return decode_next(decoder)

        async def serve(processor, scheduler):
            sending = asyncio.ensure_future(request(processor))
            while len(scheduler.ids) < 1500 and not sending.done():
                await asyncio.sleep(0.01)
            self.assertFalse(sending.done())
            may_go_on.set()
            return await sending

        with (
            serving(family, "on") as processor,
            mock.patch.object(decode.StretchDecoder, "decode_next", held),
        ):
            scheduler = scheduler_of(processor)
            output = asyncio.run(serve(processor, scheduler))
            if (family, this_card()) == ("qwen3_vl", "h100"):
                self.assertEqual(type(output.mm_items[0].feature).__name__, "CudaIpcTensorTransportProxy")
            scheduler.take(output)
            self.assertEqual(cuda_ipc.unreturned_leases(processor), 0)
            self.assertIn("early_prefill", parts.used())
        self.assertEqual(
            [token for tokens in scheduler.computed for token in tokens], list(whole.computed[0])
        )
        self.assertLess(max(map(distance, scheduler.rows, whole.rows)), 0.1)  # a wrong row is at about 1
        for positions in scheduler.positions:
            assert_identical(positions, whole.positions[0][:, : positions.shape[1]])

    def test_skipping_frames_is_opt_in_on_the_card(self):
        results = {}
        for setting in ("exact", "exact,+skip_frames"):
            with serving("qwen3_vl", setting) as processor:
                results[setting] = features(processor.prepared([], [long_clip()]))
                self.assertEqual("skip_frames" in parts.used(), "+" in setting or this_card() == "rocm")
        assert_identical(*results.values())
