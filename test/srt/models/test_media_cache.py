"""Media that is sent again, through SGLang's real processors: stock's results, without stock's work."""

import asyncio
import contextlib
import functools
import gc
import importlib
import itertools
import mmap
import os
import pickle
import random
import struct
import sys
import tempfile
import threading
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from unittest import mock

import psutil
import torch
from parameterized import parameterized
from PIL import ExifTags
from transformers import PreTrainedTokenizerBase

import sglang_vl_fastpath
from sglang_vl_fastpath.processor import patchify, pipeline
from sglang_vl_fastpath.processor.cache import cache as media_cache
from sglang_vl_fastpath.processor.cache.reaper import SHM
from sglang_vl_fastpath.processor.inputs import digests
from sglang_vl_fastpath.processor.output import finish
from sglang_vl_fastpath.processor.validation import grids as grid_limits
from sglang_vl_fastpath.processor.video import decode as video_decode
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from support import TestCase, needs_sglang, outcome
from support.work import counting_work

IMAGES = [encode_image(picture(260 + 40 * (n % 3), 256, n), "PNG" if n == 1 else "JPEG") for n in range(4)]
PROCESSORS = TOWERS[1:]
NO_WORK = ("images decoded", "videos opened", "hashes", "features kept", "features copied to be sent")


@functools.cache
def clip(number):
    return mp4_clip(96 + 32 * (number % 2), 64, 8 + 4 * number, fps=4, seed=number)


@contextlib.contextmanager
def serving(family, setting="exact", megabytes=None, **options):
    env = {} if megabytes is None else {"SGLANG_VL_FASTPATH_CACHE_MB": str(megabytes)}
    with (
        mock.patch.dict(os.environ, env),
        parts.setting(setting),
        contextlib.closing(parts.Processor(family, **options)) as processor,
    ):
        yield processor


def request(processor, images=(), videos=(), **fields):
    return processor.process(processor.family.prompt(len(images), len(videos)), images, videos, **fields)


def padded(video, size):
    """The same MP4 with an unused box at its end."""
    return (video + struct.pack(">I4s", size - len(video), b"free")).ljust(size, b"\0")


def budget_of(size):
    name = "sglang.srt.multimodal.media_budget"  # from 1.0 on
    return importlib.import_module(name).media_budget(size) if find_spec(name) else contextlib.nullcontext()


def media_types():
    from sglang.srt.managers import io_struct

    return io_struct.ImageData, io_struct.VideoData


class CacheTestCase(TestCase):
    def compare(self, family, scenario, megabytes=None, **options):
        """Runs `scenario(processor)` on stock and with the cache, and returns the cache's counts."""
        with serving(family, "off", **options) as processor:
            self.assertIsNone(processor.cache)
            stock = scenario(processor)
        with serving(family, megabytes=megabytes, **options) as processor:
            assert_identical(scenario(processor), stock)
            self.assertIn("media_cache", parts.used())
            return processor.cache.hits, processor.cache.misses


@needs_sglang
class TestResults(CacheTestCase):
    @parameterized.expand(FAMILIES)
    def test_any_mix_and_order_of_seen_and_new_media(self, family):
        def scenario(processor):
            rng, kind, results = random.Random(0), processor.family, []
            for _ in range(14):
                images = rng.choices(IMAGES, k=rng.randint(0, 3))
                videos = [clip(rng.randrange(3)) for _ in range(rng.randint(not images, 2))]
                marks = [kind.image_mark] * len(images) + [kind.video_mark] * len(videos)
                rng.shuffle(marks)
                text = "".join(f"{mark}{rng.choice(['', ' and ', '7'])}" for mark in marks) + "?"
                urls = [data_url(image) if rng.random() < 0.5 else image for image in images]
                results.append(processor.prepared(urls, videos, text))
            return results

        hits, misses = self.compare(family, scenario)
        self.assertLessEqual(misses, 2 * len(IMAGES) + 3)  # Qwen3-VL treats images beside a video differently
        self.assertGreater(hits, 2 * misses)

    @parameterized.expand(PROCESSORS)
    def test_prompts_of_ids_and_odd_prompts(self, family):
        def scenario(processor):
            kind, encode = processor.family, processor.sglang._tokenizer.encode
            image, video = (f"<|{dict(kind.tokens)[name]}|>" for name in ("image", "video"))
            calls = [
                (IMAGES[:2], [], encode(kind.prompt(2))),
                (IMAGES[:1], [clip(0)], encode(kind.prompt(1, 1))),
                ([], [clip(0)], f"bare:{video}1"),
                (IMAGES[:2], [], f"a{image}{image}b"),
                (IMAGES[:1], [], "no mark"),
                (IMAGES[:1], [], "the old mark: <image>"),
            ]
            results = [outcome(processor.prepared, *call) for call in calls * 2]
            return [ValueError if isinstance(one, type) else one for one in results]  # as the checks do

        self.assertGreater(self.compare(family, scenario)[0], 3)

    @parameterized.expand(product(PROCESSORS, ("image", "video")))
    def test_a_file_that_changes_under_the_same_path(self, family, kind):
        file = Path(
            self.enterContext(tempfile.TemporaryDirectory()), f"media.{'jpg' if kind == 'image' else 'mp4'}"
        )
        versions = IMAGES[::2] if kind == "image" else [clip(0), clip(2)]

        def scenario(processor):
            results = []
            for version, url in product(versions, (str(file), file.as_uri())):
                file.write_bytes(version)
                results.append(processor.prepared(**{f"{kind}s": [url]}))
            file.unlink()
            self.assertRaises(
                ValueError if processor.cache else Exception, processor.prepared, **{f"{kind}s": [str(file)]}
            )
            return results

        self.assertEqual(self.compare(family, scenario, **self.local_files())[0], 2)

    def local_files(self):
        from sglang.srt.server_args import ServerArgs

        return {"allow_local_media_files": True} if hasattr(ServerArgs, "allow_local_media_files") else {}

    @parameterized.expand(product(PROCESSORS, ("small", "large"), ("link", "in place")))
    def test_the_bytes_that_are_digested_are_those_that_are_decoded(self, family, size, how):
        """The file is A, then B from its digest until its frames are decoded, and then A again."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        clips = [padded(mp4_clip(64, 64, 4, fps=2, seed=seed), 1 << 16) for seed in (1, 2)]
        for name, content in zip("ab", clips):
            (folder / name).write_bytes(content)
        (link := folder / "clip.mp4").symlink_to("a")
        file = self.enterContext((folder / "a").open("r+b"))
        mapped = self.enterContext(mmap.mmap(file.fileno(), 0))
        mapped[:] = clips[0]  # later writes to these pages change no timestamp

        def show(number):
            if how == "link":
                link.unlink()
                link.symlink_to("ab"[number])
            else:
                mapped[:] = clips[number]

        def digest_file(path, original=digests.digest_file):
            digest = original(path)
            show(1)
            return digest

        def finish_items(*given, original=finish.finish_items):
            show(0)
            return original(*given)

        with serving(family, "off") as processor:
            right = [processor.prepared(videos=[content]) for content in clips]
        with serving(family, **self.local_files()) as processor:
            with (
                mock.patch.object(digests, "_MOST_IN_MEMORY", 1 << 20 if size == "small" else 0),
                mock.patch.object(digests, "digest_file", digest_file),
                mock.patch.object(finish, "finish_items", finish_items),
            ):
                assert_identical(processor.prepared(videos=[str(link)]), right[size == "large"])
            assert_identical([processor.prepared(videos=[content]) for content in clips], right)

    @parameterized.expand(PROCESSORS)
    def test_large_local_videos_are_charged_once_and_kept(self, family):
        file = Path(self.enterContext(tempfile.TemporaryDirectory()), "clip.mp4")
        file.write_bytes(padded(clip(0), 20 << 20))

        def scenario(processor):
            with budget_of(30 << 20):
                first = processor.prepared(videos=[str(file)])
            with budget_of(30 << 20):
                too_much = outcome(processor.prepared, videos=[str(file), file.as_uri()])
            return first, too_much, processor.prepared(videos=[file.read_bytes()])

        self.assertGreaterEqual(self.compare(family, scenario, **self.local_files())[0], 1)
        gc.collect()
        self.assertEqual([one for one in psutil.Process().open_files() if "deleted" in one.path], [])

    def test_a_large_video_that_cannot_be_copied_is_served_and_not_kept(self):
        file = Path(self.enterContext(tempfile.TemporaryDirectory()), "clip.mp4")
        file.write_bytes(clip(0))
        self.enterContext(mock.patch.object(digests, "_MOST_IN_MEMORY", 0))
        self.enterContext(mock.patch("tempfile.TemporaryFile", side_effect=OSError(28, "No space")))

        def scenario(processor):
            return [processor.prepared(videos=[str(file)]) for _ in range(2)]

        self.assertEqual(self.compare("qwen3_vl", scenario, **self.local_files()), (0, 2))

    @parameterized.expand(PROCESSORS)
    def test_inference_mode(self, family):
        def scenario(processor):
            with torch.inference_mode():
                outputs = [
                    asyncio.run(request(processor, IMAGES[:1], videos)) for videos in ([], [clip(0)]) * 2
                ]
                return [
                    [item.feature for item in path.deliver(processor, one)[1].mm_items] for one in outputs
                ]

        self.assertGreaterEqual(self.compare(family, scenario)[0], 3)

    @parameterized.expand(["qwen2_5_vl", "glm4v"])
    def test_tiny_images_are_decoded_once_and_never_kept(self, family):
        tiny = [encode_image(picture(56, 60 + n, n), kind) for n, kind in enumerate(("PNG", "JPEG"))]

        def scenario(processor):
            with counting_work() as counts:
                results = [processor.prepared(some) for some in (tiny, [tiny[0], IMAGES[0], tiny[1]]) * 2]
            self.assertEqual(counts["images decoded"], 9 if processor.cache else 10)
            self.assertEqual(counts["features kept"], int(processor.cache is not None))
            return results, processor.prepared([tiny[0], IMAGES[1], tiny[0], IMAGES[1]])

        self.assertEqual(self.compare(family, scenario)[0], 2)

    @parameterized.expand([(1,), (-1,)])
    def test_a_url_that_gives_two_images_in_one_request_poisons_nothing(self, order):
        from sglang.srt.multimodal.media_artifacts.base import load_image

        home, url = sys.modules[load_image.__module__], data_url(b"it changes")
        versions = [encode_image(picture(56, 56)), IMAGES[0]][::order]

        def fetch(given, original=home.get_image_bytes):
            return versions.pop() if given is url else original(given)

        with serving("glm4v", "off") as processor:
            right = processor.prepared(IMAGES[:1])
        with serving("glm4v") as processor:
            with mock.patch.object(home, "get_image_bytes", fetch):
                processor.prepared([url, url, IMAGES[1]])
            assert_identical((processor.prepared(IMAGES[:1]), versions), (right, []))

    @parameterized.expand(PROCESSORS)
    def test_pillow_images_that_differ_only_in_their_orientation(self, family):
        def turned(orientation):
            image = picture(448, 320)
            image.getexif()[ExifTags.Base.Orientation] = orientation
            image.info["exif"] = image.getexif().tobytes()
            return image

        found = []
        for setting in ("off", "exact"):
            with serving(family, setting) as processor:
                found.append([processor.prepared([turned(one)]) for one in (6, 1, 3, 6)])
        assert_identical(*found)

    def test_equal_bytes_with_other_options(self):
        _, video = media_types()
        options = [None, {"max_frames": 2}, {"fps": 1}]

        def scenario(processor):
            return [processor.prepared(videos=[video(clip(2), some)]) for some in options * 2]

        self.assertEqual(self.compare("glm4v", scenario), (3, 3))
        with serving("glm4v") as processor:
            self.assertEqual(len({len(result["input_ids"]) for result in scenario(processor)}), 3)

    @parameterized.expand(PROCESSORS)
    def test_a_change_of_the_processors_settings(self, family):
        def scenario(processor):
            before = processor.prepared(IMAGES[:1], [clip(2)])
            processor.sglang.video_config = {"fps": 1}
            return (
                before,
                processor.prepared(IMAGES[:1], [clip(2)]),
                processor.prepared(IMAGES[:1], [clip(2), clip(1)]),
            )

        self.assertEqual(self.compare(family, scenario, mm_processor_worker_num=1), (3, 4))

    @parameterized.expand(PROCESSORS)
    def test_other_salts_share_nothing(self, family):
        def scenario(processor):
            media = [{"images": IMAGES[:1]}, {"videos": [clip(0)]}]
            return [
                processor.prepared(**one, cache_salt=salt) for salt in ("a", "b", None, "a") for one in media
            ]

        self.assertEqual(self.compare(family, scenario), (2, 6))

    @parameterized.expand(PROCESSORS)
    def test_errors_are_of_stocks_kind_and_are_not_kept(self, family):
        def message(processor, *call, **fields):
            try:
                processor.prepared(*call, **fields)
            except Exception as error:
                return isinstance(error, ValueError), "hash mismatch" in str(error)

        def scenario(processor):
            processor.prepared(IMAGES[:1])
            calls = [([IMAGES[0], IMAGES[1][:500]], []), (["no base64!"], []), ([], [clip(0)[:700]])]
            found = [message(processor, *call) for call in calls * 2]
            self.assertNotIn(None, found)
            return [*found, message(processor, IMAGES[:1], mm_content_hashes=["sha256:" + "0" * 64])]

        self.compare(family, scenario)

    @parameterized.expand(PROCESSORS)
    def test_evictions_and_an_item_above_the_budget(self, family):
        large = encode_image(picture(1100, 900))

        def scenario(processor):
            results = [processor.prepared([image]) for image in [*IMAGES, *IMAGES, large, large, IMAGES[3]]]
            if store := processor.cache and processor.cache.store:
                self.assertGreater(store.evictions, 0)
                files = {file.stat().st_ino: file.stat().st_blocks for file in store._folder.path.iterdir()}
                self.assertTrue(0 < 512 * sum(files.values()) <= 3 << 20)
            return results

        self.assertEqual(self.compare(family, scenario, megabytes=3), (1, 10))

    def test_with_sglangs_own_cache_only_requests_with_a_video_use_ours(self):
        def scenario(processor):
            with counting_work() as counts:
                results = [
                    processor.prepared(IMAGES[:1], videos) for videos in ([], [], [clip(0)], [clip(0)])
                ]
            self.assertEqual(counts["features kept"], 2 * (processor.cache is not None))
            return results

        self.assertEqual(self.compare("qwen2_5_vl", scenario, mm_preprocess_cache_size_mb=64)[0], 2)


@needs_sglang
class TestWork(CacheTestCase):
    @parameterized.expand(product(PROCESSORS, ((2, 0), (0, 1), (2, 2))))
    def test_a_miss_is_written_once_and_a_hit_costs_nothing(self, family, numbers):
        media = IMAGES[: numbers[0]], [clip(n) for n in range(numbers[1])]
        with serving(family) as processor:
            turns = []
            for _ in range(2):
                with counting_work() as counts:
                    output = asyncio.run(request(processor, *media))
                    self.assertTrue(
                        all(item.pad_value for item in output.mm_items), "the scheduler must not hash"
                    )
                    ids, inputs = path.deliver(processor, output)
                turns.append((counts, ids, [item.feature for item in inputs.mm_items]))
        (miss, *first), (hit, *second) = turns
        assert_identical(second, first)
        self.assertEqual((miss["images decoded"], miss["videos opened"]), numbers)
        self.assertEqual((miss["features kept"], miss["features copied to be sent"]), (len(first[1]), 0))
        self.assertEqual({name: hit[name] for name in NO_WORK}, dict.fromkeys(NO_WORK, 0))
        self.assertLess(hit["characters"], 200 + 400 * numbers[1])

    def test_one_of_two_videos_is_not_decoded_again(self):
        """Qwen2.5-VL makes one item of both."""
        with serving("qwen2_5_vl") as processor, counting_work() as counts:
            for numbers in ((0, 1), (1,), (1, 0), (0, 1, 2), (1, 0)):
                processor.prepared(videos=list(map(clip, numbers)))
        self.assertEqual((counts["videos opened"], counts["features kept"], counts["hashes"]), (3, 4, 4))

    def test_nothing_that_is_written_to_a_feature_reaches_the_kept_copy(self):
        with serving("qwen3_vl") as processor:
            expected = processor.prepared(IMAGES[:1])["items"][0]["feature"].clone()
            _, received = path.deliver(processor, asyncio.run(request(processor, IMAGES[:1])))
            received.mm_items[0].feature.fill_(7)
            unsent = asyncio.run(request(processor, IMAGES[:1]))
            unsent.mm_items[0].feature.fill_(5)
            self.assertEqual(path.deliver(processor, unsent)[1].mm_items[0].feature.unique().tolist(), [5])
            _, again = path.deliver(processor, asyncio.run(request(processor, IMAGES[:1])))
            assert_identical(again.mm_items[0].feature, expected)
            self.assertEqual(processor.cache.hits, 3)

    def test_an_item_that_is_flushed_in_flight_stays_valid(self):
        with serving("glm4v") as processor:
            expected = processor.prepared(videos=[clip(0)])["items"][0]["feature"].clone()
            early, late = (asyncio.run(request(processor, videos=[clip(0)])) for _ in range(2))
            _, received = path.deliver(processor, early)
            processor.cache.clear()
            self.assertEqual(processor.cache.store.size, 0)
            for inputs in (received, path.deliver(processor, late)[1]):
                assert_identical(inputs.mm_items[0].feature, expected)

    def test_a_hit_travels_inline_across_nodes(self):
        with serving("qwen3_vl") as processor:
            expected = processor.prepared(videos=[clip(0)])
            with counting_work() as counts:
                output = asyncio.run(request(processor, videos=[clip(0)]))
            assert_identical(processor.contents(pickle.loads(pickle.dumps(output))), expected)
        self.assertEqual(counts["videos opened"], 0)

    def test_naming_a_known_image_too_often_is_refused(self):
        for family in ("qwen3_vl", "glm4v"):
            with serving(family) as processor, mock.patch.object(grid_limits, "MAX_PATCHES", 1000):
                processor.prepared(IMAGES[:1])
                with self.assertRaisesRegex(ValueError, "the limit is 1000"):
                    processor.prepared(IMAGES[:1] * 9)

    @parameterized.expand(product(PROCESSORS, ("images", "videos")))
    def test_naming_a_new_item_too_often_is_refused_after_one_decode(self, family, kind):
        one = IMAGES[0] if kind == "images" else clip(1)
        with (
            serving(family) as processor,
            mock.patch.object(grid_limits, "MAX_PATCHES", 10000),
            mock.patch.object(patchify, "patchify_images", side_effect=AssertionError),
            counting_work() as counts,
            self.assertRaisesRegex(ValueError, "the limit is 10000"),
        ):
            processor.prepared(**{kind: [one] * 100 + [bytes(bytearray(one)) for _ in range(100)]})
        self.assertEqual(counts["images decoded"] + counts["videos opened"], 1)

    @parameterized.expand(PROCESSORS)
    def test_our_own_steps_grow_in_proportion_to_the_images(self, family):
        images, folder = (
            [encode_image(picture(104, 104, n)) for n in range(161)],
            str(Path(pipeline.__file__).parents[1]),
        )

        def steps(processor, some):
            count = itertools.count()

            def trace(frame, event, _):
                return trace if frame.f_code.co_filename.startswith(folder) and next(count) >= 0 else None

            sys.settrace(
                trace
            )  # with one worker, all but the loaders' and the writer's work is on this thread
            try:
                asyncio.run(request(processor, some))
            finally:
                sys.settrace(None)
            return next(count)

        with serving(family, mm_processor_worker_num=1) as processor:
            _, few, many = (steps(processor, some) for some in (images[:1], images[1:33], images[33:]))
        self.assertLess(many, 4.2 * few)

    @parameterized.expand(["qwen2_5_vl", "glm4v"])
    def test_a_hit_with_a_long_text_is_tokenised_off_the_event_loop(self, family):
        threads = []
        with serving(family, mm_processor_worker_num=2) as processor:
            processor.prepared(IMAGES[:1])

            def spy(*args, call=PreTrainedTokenizerBase.encode, **kwargs):
                threads.append(threading.current_thread() is threading.main_thread())
                return call(*args, **kwargs)

            with mock.patch.object(PreTrainedTokenizerBase, "encode", spy):
                for text in ("?", "so far " * 2000):
                    processor.prepared(IMAGES[:1], text=processor.family.prompt(1) + text)
            self.assertEqual((threads, processor.cache.hits), ([True, False], 2))


@needs_sglang
class TestConcurrency(CacheTestCase):
    @contextlib.contextmanager
    def held(self):
        """Until `go` is set, every video that is being decoded waits."""
        reached, go = threading.Event(), threading.Event()

        def fill(*args, fill=video_decode.StretchDecoder.decode_next):
            reached.set()
            go.wait(60)
            return fill(*args)

        with mock.patch.object(video_decode.StretchDecoder, "decode_next", fill):
            try:
                yield reached, go
            finally:
                go.set()

    @parameterized.expand(product(("qwen3_vl", "glm4v"), (None, 1), (False, True)))
    def test_eight_clients_cause_one_decode(self, family, megabytes, first_leaves):
        video = mp4_clip(320, 256, 16, fps=4)  # above 1 MiB, once it is prepared

        async def scenario(processor, reached, go):
            first = asyncio.create_task(request(processor, videos=[video]))
            await asyncio.to_thread(reached.wait, 60)
            others = [asyncio.create_task(request(processor, videos=[video])) for _ in range(7)]
            while next(iter(processor.cache.in_flight.values())).followers < 7:
                await asyncio.sleep(0.01)
            if first_leaves:
                first.cancel()
            go.set()
            return await asyncio.gather(*others, *[first] * (not first_leaves))

        with serving(family, "off") as processor:
            stock = processor.prepared(videos=[video])
        with (
            serving(family, megabytes=megabytes) as processor,
            self.held() as events,
            counting_work() as counts,
        ):
            for output in asyncio.run(asyncio.wait_for(scenario(processor, *events), 120)):
                assert_identical(processor.contents(output), stock)
            self.assertEqual(
                (processor.cache.in_flight, bool(processor.cache.store.size)), ({}, not megabytes)
            )
        self.assertEqual(counts["videos opened"], 1 + first_leaves)

    def test_an_icon_does_not_keep_clients_from_sharing_a_video(self):
        async def scenario(processor):
            await asyncio.gather(
                *(request(processor, [encode_image(picture(32, 32))], [clip(1)]) for _ in range(6))
            )

        with serving("qwen2_5_vl") as processor, counting_work() as counts:
            asyncio.run(scenario(processor))
        self.assertEqual(counts["videos opened"], 1)

    def test_every_client_of_a_broken_video_gets_the_error(self):
        async def scenario(processor):
            calls = [request(processor, videos=[clip(0)[:700]]) for _ in range(8)]
            return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

        with serving("qwen3_vl") as processor:
            self.assertEqual({type(error) for error in asyncio.run(scenario(processor))}, {ValueError})
            self.assertEqual((processor.cache.in_flight, processor.cache.store.size), ({}, 0))

    @parameterized.expand(product(("qwen2_5_vl", "glm4v"), (1, 2)))
    def test_small_requests_do_not_wait_for_a_video(self, family, workers):
        """Neither a hit, nor an image that the video's own request has too."""

        async def scenario(processor, reached, go):
            slow = asyncio.create_task(request(processor, IMAGES[:1], [clip(1)]))
            await asyncio.to_thread(reached.wait, 60)
            await asyncio.wait_for(request(processor, videos=[clip(0)]), 30)
            await asyncio.wait_for(request(processor, IMAGES[:1]), 30)
            self.assertFalse(slow.done())
            go.set()
            await slow

        with serving(family, mm_processor_worker_num=workers) as processor:
            processor.prepared(videos=[clip(0)])
            with self.held() as events:
                asyncio.run(scenario(processor, *events))

    @parameterized.expand(PROCESSORS)
    def test_a_logo_does_not_wait_for_a_larger_request_that_has_it_too(self, family):
        reached, go = asyncio.Event(), asyncio.Event()

        async def look_up(*args, original=media_cache.CacheSession.look_up):
            new = await original(*args)
            if not reached.is_set():
                reached.set()
                await go.wait()
            return new

        async def scenario(processor):
            large = asyncio.create_task(request(processor, IMAGES))
            await reached.wait()
            await asyncio.wait_for(request(processor, IMAGES[:1]), 30)
            go.set()
            await large

        with serving(family) as processor, mock.patch.object(media_cache.CacheSession, "look_up", look_up):
            asyncio.run(scenario(processor))
            self.assertEqual(processor.cache.in_flight, {})

    def test_work_from_before_a_flush_is_not_kept(self):
        async def scenario(processor, reached, go):
            task = asyncio.create_task(request(processor, videos=[clip(0)]))
            await asyncio.to_thread(reached.wait, 60)
            processor.cache.clear()
            go.set()
            return await task

        with serving("qwen3_vl") as processor, self.held() as events:
            self.assertTrue(asyncio.run(scenario(processor, *events)).mm_items[0].feature.numel())
            self.assertEqual(processor.cache.store.size, 0)


@needs_sglang
class TestSwitches(CacheTestCase):
    def test_a_budget_of_zero_turns_it_off(self):
        with serving("qwen3_vl", megabytes=0) as processor:
            processor.prepared(IMAGES[:1])
            [row] = [row for row in sglang_vl_fastpath.status() if row.name == "media_cache"]
            self.assertEqual(
                (processor.cache, row.state, row.reason), (None, "off", "SGLANG_VL_FASTPATH_CACHE_MB is 0")
            )

    @parameterized.expand([("exact", 0), ("exact,-media_cache", None), ("exact", None)])
    def test_any_start_removes_what_a_killed_server_left(self, setting, megabytes):
        left = SHM / f"sglang_vl_fastpath-0-0-0-{os.getpid()}"  # nobody holds its lock
        left.mkdir()
        with serving("glm4v", setting, megabytes):
            self.assertFalse(left.exists())

    @parameterized.expand(product(PROCESSORS, ("exact,-qwen_media,-glm_media", "off,+media_cache")))
    def test_it_needs_no_other_stage(self, family, setting):
        results = []
        for chosen in ("off", setting):
            with serving(family, chosen) as processor:
                turns = [([], [clip(0)]), (IMAGES[:1], [clip(0), clip(1)]), (IMAGES[:1], [clip(1)])]
                results.append([processor.prepared(*turn) for turn in turns])
                hits = processor.cache and processor.cache.hits
        assert_identical(*results)
        self.assertEqual(hits, 3)

    def test_a_wrong_budget_is_an_error(self):
        with (
            self.assertRaisesRegex(ValueError, "CACHE_MB must be a whole number"),
            serving("qwen3_vl", megabytes="4G"),
        ):
            pass

    def test_decoded_media_is_left_to_stock(self):
        with serving("qwen2_5_vl") as processor:
            processor.prepared([picture(64, 64)])
            self.assertEqual((processor.cache.store.size, "media_cache" in parts.used()), (0, False))
