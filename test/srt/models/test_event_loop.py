"""Where media is prepared, how much of it at once, and what happens to errors and cancelled requests."""

import asyncio
import contextlib
import functools
import threading
import uuid
from itertools import product
from unittest import mock

from parameterized import parameterized

from sglang_vl_fastpath.processor import patchify
from sglang_vl_fastpath.processor.inputs import disconnects
from sglang_vl_fastpath.processor.validation import grids as grid_limits
from sglang_vl_fastpath.processor.video import decode as video_decode
from sglang_vl_fastpath.processor.video.stream import Stream
from sglang_vl_fastpath.processor.workers import pools
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import TestCase

IMAGE = encode_image(picture(200, 150))
FAMILIES = ["qwen2_5_vl", "qwen3_vl", "glm4v"]
LONG, SHORT = 40, 4  # frames
# A host on which the main lane holds two long clips, and the express lane takes no long one
SMALL_HOST = 12 * LONG


@functools.cache
def clip(frames=LONG):
    return mp4_clip(160, 120, frames, fps=2) if frames == LONG else mp4_clip(64, 48, frames, fps=2)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))  # a hang fails the test


class Gate:
    """Holds every long clip at its first frame until it is opened, and counts what passes."""

    def __init__(self):
        self.open, self.streams, self.frames = threading.Event(), 0, 0
        self._iterate = Stream.__iter__

    def iterate(self, stream):
        is_long = stream.frame_bytes == 3 * 160 * 120
        self.streams += is_long
        for frame in self._iterate(stream):
            if is_long:
                self.open.wait(90)
                self.frames += 1
            yield frame

    async def until(self, streams):
        while self.streams < streams:
            await asyncio.sleep(0.01)


class TestEventLoop(TestCase):
    def processor(self, family, count=1, memory=SMALL_HOST, **options):
        self.enterContext(parts.setting("on"))
        self.enterContext(mock.patch("torch.get_num_threads", return_value=1))  # one frame at a time
        self.enterContext(
            mock.patch.object(video_decode, "peak_bytes", lambda ctx, handle, plan: handle.probe.num_frames)
        )
        with mock.patch.object(pools, "memory_limit", return_value=memory):
            processor = parts.Processor(family, mm_processor_worker_num=count, **options)
        return self.enterContext(contextlib.closing(processor))

    def gate(self):
        gate = Gate()
        self.enterContext(mock.patch.object(Stream, "__iter__", lambda stream: gate.iterate(stream)))
        self.addCleanup(gate.open.set)
        return gate

    def video(self, processor, frames=LONG):
        """Each from another client, so that the media cache does not make them one."""
        prompt, salt = processor.family.prompt(videos=1), uuid.uuid4().hex
        return asyncio.create_task(processor.process(prompt, videos=[clip(frames)], cache_salt=salt))

    @parameterized.expand(product(FAMILIES, (1, 2)))
    def test_an_image_and_a_short_clip_pass_long_ones_that_fill_the_memory(self, family, count):
        processor, gate = self.processor(family, count), self.gate()

        async def scenario():
            videos = [self.video(processor) for _ in range(5)]
            await gate.until(2)
            await processor.process(processor.family.prompt(1), [IMAGE])
            await self.video(processor, SHORT)
            await asyncio.sleep(0.2)
            self.assertEqual((gate.streams, gate.frames), (2, 0))
            gate.open.set()
            return await asyncio.gather(*videos)

        self.assertEqual(len({tuple(output.input_ids) for output in run(scenario())}), 1)

    @parameterized.expand(FAMILIES)
    def test_a_large_host_decodes_as_many_at_once_as_sglang_has_loaders(self, family):
        processor, gate = self.processor(family, memory=1 << 40, mm_io_worker_num=7), self.gate()

        async def scenario():
            videos = [self.video(processor) for _ in range(7)]
            await gate.until(7)
            gate.open.set()
            await asyncio.gather(*videos)

        run(scenario())

    @parameterized.expand(FAMILIES)
    def test_a_short_clip_passes_long_ones_that_fill_the_threads(self, family):
        processor, gate = self.processor(family, memory=1 << 40, mm_io_worker_num=2), self.gate()

        async def scenario():
            videos = [self.video(processor) for _ in range(3)]
            await gate.until(2)
            await self.video(processor, SHORT)
            self.assertEqual((gate.streams, gate.frames), (2, 0))
            gate.open.set()
            await asyncio.gather(*videos)

        run(scenario())

    def test_an_image_does_not_wait_for_a_list_of_frames_that_another_request_has_beside_it(self):
        processor, gate = self.processor("qwen3_vl"), self.gate()
        frames, prompt = [encode_image(picture(160, 120))] * 8, processor.family.prompt

        async def scenario():
            large = asyncio.create_task(processor.process(prompt(1, 1), [IMAGE], [frames]))
            await gate.until(1)
            await processor.process(prompt(1), [IMAGE])
            self.assertEqual(gate.frames, 0)
            gate.open.set()
            await large

        run(scenario())

    def test_lists_of_frames_wait_for_room_before_they_are_decoded(self):
        processor, gate = self.processor("qwen3_vl"), self.gate()
        frames, prompt = [encode_image(picture(160, 120))] * LONG, processor.family.prompt(0, 1)

        async def scenario():
            lists = [
                asyncio.create_task(processor.process(prompt, [], [frames], cache_salt=salt))
                for salt in "abcd"
            ]
            await gate.until(2)
            await self.video(processor, SHORT)
            self.assertEqual(gate.streams, 2)
            gate.open.set()
            await asyncio.gather(*lists)

        run(scenario())

    @parameterized.expand(FAMILIES)
    def test_cancelled_requests_stop_decoding_and_free_their_room(self, family):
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
        self.assertLessEqual(gate.frames, LONG + 2)

    @parameterized.expand([(1,), (2,)])
    def test_work_that_requests_share_outlives_the_one_that_started_it(self, count):
        processor = self.processor("qwen2_5_vl", count, mm_preprocess_cache_size_mb=64)
        owner, started, go_on = processor.sglang, threading.Event(), threading.Event()

        def slow(*args, decode=owner.decode_media_snapshot):
            started.set()
            go_on.wait(60)
            return decode(*args)

        async def scenario():
            first = asyncio.create_task(processor.process(processor.family.prompt(1), [IMAGE]))
            await asyncio.to_thread(started.wait, 60)
            second = asyncio.create_task(processor.process(processor.family.prompt(1), [IMAGE]))
            await asyncio.sleep(0.2)
            first.cancel()
            await asyncio.wait([first])
            go_on.set()
            return await second

        with mock.patch.object(owner, "decode_media_snapshot", side_effect=slow) as decode:
            self.assertEqual(len(run(scenario()).mm_items), 1)
        self.assertEqual((decode.call_count, "qwen_pixels" in parts.used()), (1, True))

    def test_a_client_that_disconnects_cancels_its_video(self):
        from starlette.requests import Request

        processor, gate = self.processor("qwen3_vl"), self.gate()

        async def receive():
            if not gate.streams:
                await asyncio.Event().wait()
            return {"type": "http.disconnect"}

        async def scenario():
            disconnects.clients["one"] = client = Request({"type": "http"}, receive)
            await processor.process(processor.family.prompt(videos=1), videos=[clip()], rid="one")
            return client

        self.assertRaisesRegex(ValueError, "disconnected", run, scenario())

    @parameterized.expand(FAMILIES)
    def test_with_one_worker_a_video_still_leaves_the_event_loop(self, family):
        processor, threads = self.processor(family), []

        def spy(*args, make=patchify.patchify_video):
            threads.append(threading.current_thread().name.partition("_")[0])
            return make(*args)

        with mock.patch.object(patchify, "patchify_video", spy):
            processor.prepared([IMAGE], [clip()])
        self.assertEqual(threads, ["fastpath-video"])
        self.assertIsNot(processor.sglang.fastpath.tokenizer, processor.sglang._tokenizer)

    @parameterized.expand(product((1, 2), (0, 1)))
    def test_a_stray_image_token_is_a_value_error(self, count, videos):
        processor = self.processor("qwen2_5_vl", count)
        with self.assertRaisesRegex(ValueError, "more image or video placeholders"):
            run(
                processor.process(
                    processor.family.prompt(1, videos) + "<|image_pad|>", [IMAGE], [clip()] * videos
                )
            )
        self.assertTrue(processor.prepared([IMAGE])["items"])

    def test_a_processor_that_bypasses_the_patches_is_reported(self):
        from sglang.srt.server_args import ServerArgs

        has_flag = hasattr(ServerArgs, "enable_token_space_processor")  # from 1.0 on
        if has_flag:
            from sglang.srt.multimodal.token_space_mm_process.registry import register_token_space_models

            register_token_space_models()
        with parts.setting("on"), mock.patch("logging.Logger.warning") as warning:
            parts.Processor("qwen3_vl", **{"enable_token_space_processor": True} if has_flag else {}).close()
        ours = [call.args[1:] for call in warning.call_args_list if call.args[0] == "%s is not used: %s."]
        self.assertEqual(
            [(name, "--enable-token-space" in why) for name, why in ours],
            [(name, True) for name in ("qwen_processor", "qwen_media")] * has_flag,
        )


class TestGridLimit(TestCase):
    @parameterized.expand(product(FAMILIES, ("image", "video")))
    def test_refused(self, family, kind):
        side = grid_limits.MAX_SIDE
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
