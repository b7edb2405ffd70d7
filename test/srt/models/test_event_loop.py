"""Where media is prepared, how much of it at once, and what happens to errors and cancelled requests."""

import asyncio
import contextlib
import functools
import threading
from itertools import product
from unittest import mock

from parameterized import parameterized

from sglang_vl_fastpath.patches import clips, grid_limit, media, qwen_video, workers
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.media import encode_image, mp4_clip, picture
from support import TestCase

IMAGE = encode_image(picture(200, 150))
FAMILIES = ["qwen2_5_vl", "qwen3_vl", "glm4v"]


@functools.cache
def clip():
    return mp4_clip(160, 120, 40, fps=2)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))  # a hang fails the test


class Gate:
    """Holds every stream at its first frame until it is opened, and counts what passes."""

    def __init__(self):
        self.open, self.streams, self.frames = threading.Event(), 0, 0
        self._stream = clips.stream_frames

    def __call__(self, *args):
        self.streams += 1
        for frame in self._stream(*args):
            self.open.wait(60)
            self.frames += 1
            yield frame

    async def until(self, streams):
        while self.streams < streams:
            await asyncio.sleep(0.01)


class TestEventLoop(TestCase):
    def processor(self, family, workers=1):
        self.enterContext(parts.setting("on"))
        return self.enterContext(contextlib.closing(parts.Processor(family, mm_processor_worker_num=workers)))

    def gate(self):
        gate = self.enterContext(mock.patch.object(clips, "stream_frames", Gate()))
        self.addCleanup(gate.open.set)
        return gate

    def video(self, processor):
        return asyncio.create_task(processor.process(processor.family.prompt(videos=1), videos=[clip()]))

    @parameterized.expand(FAMILIES)
    def test_an_image_is_served_while_videos_wait_and_only_two_are_decoded(self, family):
        processor, gate = self.processor(family), self.gate()

        async def scenario():
            videos = [self.video(processor) for _ in range(5)]
            await gate.until(2)
            await processor.process(processor.family.prompt(1), [IMAGE])
            await asyncio.sleep(0.2)
            self.assertEqual(gate.streams, workers.MIN_VIDEO_SLOTS)
            gate.open.set()
            return await asyncio.gather(*videos)

        self.assertEqual(len({tuple(output.input_ids) for output in run(scenario())}), 1)

    @parameterized.expand(FAMILIES)
    def test_cancelled_requests_stop_decoding_and_free_their_slots(self, family):
        processor, gate = self.processor(family), self.gate()

        async def scenario():
            videos = [self.video(processor) for _ in range(4)]
            await gate.until(2)
            for task in videos:
                task.cancel()
            await asyncio.wait(videos)
            gate.open.set()
            await self.video(processor)

        run(scenario())
        self.assertEqual(gate.streams, 3)
        self.assertLessEqual(gate.frames, 40 + 2)

    def test_a_result_that_nobody_waits_for_gives_back_its_cuda_ipc_lease(self):
        from sglang.srt.multimodal.transport.cuda_ipc import CudaIpcTensorTransportProxy

        owner, started, finish = self.processor("qwen3_vl").sglang, threading.Event(), threading.Event()
        lease = object.__new__(CudaIpcTensorTransportProxy)  # a real one, and its pool, need a GPU

        def work(processor):
            started.set()
            finish.wait(60)
            return [mock.Mock(feature=lease)], None, None

        async def scenario():
            task = asyncio.create_task(owner.mm_processor_executor.run(work))
            await asyncio.to_thread(started.wait, 60)
            task.cancel()
            await asyncio.wait([task])
            finish.set()
            await owner.mm_processor_executor.run(lambda processor: None)

        with mock.patch.object(type(owner), "cudaipc_mmfeature_pool", create=True) as pool:
            run(scenario())
        pool.cancel_proxy.assert_called_once_with(lease)

    def test_a_client_that_disconnects_cancels_its_video(self):
        from starlette.requests import Request

        processor, gate = self.processor("qwen3_vl"), self.gate()

        async def receive():
            if not gate.streams:
                await asyncio.Event().wait()
            return {"type": "http.disconnect"}

        async def scenario():
            media._client.set(Request({"type": "http"}, receive))
            await self.video(processor)

        self.assertRaisesRegex(ValueError, "disconnected", run, scenario())

    @parameterized.expand(FAMILIES)
    def test_one_worker_has_a_thread_and_a_tokenizer_of_its_own(self, family):
        processor, seen = self.processor(family), set()
        kind = type(processor.sglang._processor)

        def spy(instance, *args, call=kind.__call__, **kwargs):
            seen.add((threading.get_ident(), id(instance.tokenizer)))
            return call(instance, *args, **kwargs)

        async def scenario():
            prompt = processor.family.prompt(1, 1)
            await asyncio.gather(*(processor.process(prompt, [IMAGE], [clip()]) for _ in range(3)))

        with mock.patch.object(kind, "__call__", spy):
            run(scenario())
        [(thread, tokenizer)] = seen
        self.assertNotEqual(thread, threading.get_ident())
        self.assertNotEqual(tokenizer, id(processor.sglang._tokenizer))

    def test_video_that_decodes_on_a_gpu_shares_the_workers_thread(self):
        from sglang.srt.utils.video_decoder import VideoDecoderWrapper

        processor, threads = self.processor("qwen3_vl"), []

        def spy(reader, indices, decode=VideoDecoderWrapper.get_frames_as_tensor):
            threads.append(threading.get_ident())
            return decode(reader, indices)

        async def scenario():
            await self.video(processor)
            return await processor.sglang.mm_processor_executor.run(lambda processor: threading.get_ident())

        with (
            mock.patch.object(qwen_video, "on_gpu", return_value=True),
            mock.patch.object(VideoDecoderWrapper, "get_frames_as_tensor", spy),
        ):
            self.assertEqual([run(scenario())], threads)

    @parameterized.expand([(1,), (2,)])
    def test_a_stray_image_token_is_a_value_error(self, count):
        processor = self.processor("qwen2_5_vl", count)
        with self.assertRaisesRegex(ValueError, "more image or video placeholders"):
            run(processor.process(processor.family.prompt(1) + "<|image_pad|>", [IMAGE]))
        self.assertTrue(processor.prepared([IMAGE])["items"])


class TestGridLimit(TestCase):
    @parameterized.expand(product(FAMILIES, ("image", "video")))
    def test_refused(self, family, kind):
        side = grid_limit.MAX_SIDE
        grids = [
            [[1, side, side]],
            [[2**40, 0, 0]],
            [[side, 0, 0]] * 257,
            [[1, -2, -2]],
            [[1, 2, 10**400]],
            [[1, 2]],
            "x",
        ]
        with parts.setting("on"), contextlib.closing(parts.Processor(family)) as processor:
            for grid in grids:
                item = {"format": "processor_output", f"{kind}_grid_thw": grid}
                with self.assertRaisesRegex(ValueError, "grid"):
                    run(processor.process([1, 2, 3], **{f"{kind}s": [item]}))

    def test_a_small_image_that_would_be_resized_past_the_limit(self):
        config = {"image": {"size": {"shortest_edge": 2**33, "longest_edge": 2**34}}}
        with (
            parts.setting("on"),
            contextlib.closing(parts.Processor("qwen2_5_vl", mm_process_config=config)) as processor,
        ):
            self.assertRaisesRegex(ValueError, "the limit is", processor.prepared, [IMAGE])

    def test_real_preprocessed_input_passes(self):
        outputs = []
        for setting in ("off", "on"):
            with parts.setting(setting), contextlib.closing(parts.Processor("qwen2_5_vl")) as processor:
                text = processor.family.prompt(1)
                made = processor.sglang._processor(
                    text=[text], images=[picture(4032, 800)], return_tensors="pt"
                )
                ids = made["input_ids"][0].tolist()
                outputs.append(run(processor.process(ids, [{**made, "format": "processor_output"}])))
                self.assertEqual("grid_limit" in parts.used(), setting == "on")
        self.assertTrue(outputs[0].mrope_positions.equal(outputs[1].mrope_positions))
