"""A request's whole path on a GPU, real or pretend: the processor, the transport and the tower."""

import asyncio
import contextlib
import functools
import importlib.metadata
import os
import random
import threading
from itertools import product
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from parameterized import parameterized

from pretend_gpu.cards import CARDS
from pretend_gpu.ledger import counting
from sglang_vl_fastpath.layers import graphs
from sglang_vl_fastpath.ops import kernel
from sglang_vl_fastpath.processor import patchify
from sglang_vl_fastpath.processor.output import identity
from sglang_vl_fastpath.testing import parts, path, steps
from sglang_vl_fastpath.testing.compare import assert_identical, distance
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from support import TestCase, cuda_ipc, needs_gpu, needs_sglang
from support.cards import IS_PRETEND, documented_patches, this_card

COSTS = ("launches", "bytes", "syncs", "pageable uploads")
IMAGES = [encode_image(picture(320, 240)), encode_image(picture(150, 280, seed=1), "PNG")]
FITTING = {"images": 832, "video": 3840}  # one size of graph for each, since a server's ten take long here


class Run(NamedTuple):
    result: dict
    used: set
    counts: dict
    attention: str
    transport: str
    pixels: torch.dtype


@functools.cache
def media(kind):
    return {"images": IMAGES} if kind == "images" else {"videos": [mp4_clip(160, 96, 8, fps=2)]}


@contextlib.contextmanager
def processor_for(family, setting):
    parts.start_ranks()
    with parts.setting(setting), contextlib.closing(parts.Processor(family)) as processor:
        yield processor


def request(processor, kind):
    counts = {name: len(files) for name, files in media(kind).items()}
    return processor.process(processor.family.prompt(**counts), **media(kind))


@functools.cache
def run(family, kind, setting):
    from sglang.srt.managers import mm_schedule

    with processor_for(family, setting) as processor:
        model = path.build_model(processor)
        mm_schedule.init_mm_embedding_cache(0)
        cuda_ipc.stop_polling(processor)
        with counting() as counts:
            output = asyncio.run(request(processor, kind))
            transport = type(output.mm_items[0].feature).__name__
            ids, inputs = path.deliver(processor, output)
            embeddings = path.embed(model, (ids, inputs, 0, len(ids)))
        result = {"ids": ids, "positions": inputs.mrope_positions, "embeddings": embeddings}
        attention = type(model.visual.blocks[0].attn.qkv_backend).__name__
        return Run(result, parts.used(), counts, attention, transport, inputs.mm_items[0].feature.dtype)


@needs_gpu
@needs_sglang
class TestWholePath(TestCase):
    CASES = tuple(product(FAMILIES, ("images", "video")))

    @parameterized.expand(CASES)
    def test_the_documented_patches_run(self, family, kind):
        self.assertEqual(run(family, kind, "off").used, set())
        self.assertEqual(
            run(family, kind, "on,-fixes").used - {"grid_limit", "pad_tokens", "warm_up"},
            documented_patches(this_card(), family, kind),
        )

    @parameterized.expand(CASES)
    def test_exact_equals_stock_and_on_is_near(self, family, kind):
        stock, exact, on = (run(family, kind, setting) for setting in ("off", "exact", "on,-fixes"))
        self.assertIn(f"{family.removesuffix('_moe')}_layout", exact.used)
        self.assertTrue(stock.result["embeddings"].is_cuda)
        assert_identical(exact.result, stock.result)
        self.assertLess(distance(on.result["embeddings"], stock.result["embeddings"]), 0.02)

    @parameterized.expand(CASES)
    def test_the_card_does_no_more_than_for_stock(self, family, kind):
        stock, exact, on = (run(family, kind, setting).counts for setting in ("off", "exact", "on,-fixes"))
        print(f"{family}, {kind}:", *(f"{name} {stock[name]} to {on[name]};" for name in COSTS))
        self.assertGreater(stock["launches"], 50)
        # GLM normalises a video on the CPU, and `byte_pixels` moves that work to the card.
        moved = {"bytes"} if (family, kind) == ("glm4v", "video") else set()
        # A video that stays on the card is also downloaded once, for the media cache.
        is_downloaded = kind == "video" and run(family, kind, "off").transport != "Tensor"
        for counts in (exact, on):
            kept = {"bytes": counts["bytes down"], "syncs": 1} if is_downloaded else {}
            for name in set(COSTS) - (moved if counts is on else set()):
                self.assertLessEqual(counts[name] - kept.get(name, 0), stock[name], name)

    @parameterized.expand(product(TOWERS[1:3], ("images", "video")))
    def test_with_the_fixes_the_pixels_are_bytes_and_the_card_waits_no_more(self, family, kind):
        plain, ours = (run(family, kind, setting) for setting in ("exact,+fixes", "on"))
        fixes = {"rotary_angles"} if family == "qwen2_5_vl" else set()
        if kind == "video":
            fixes |= {"video_time", "qwen2_video_frames"} if fixes else {"qwen3_video_size"}
        self.assertEqual(ours.used - run(family, kind, "on,-fixes").used, fixes)
        self.assertEqual((ours.pixels, "byte_pixels" in ours.used), (torch.uint8, True))
        self.assertLess(distance(ours.result["embeddings"], plain.result["embeddings"]), 0.02)
        for name in ("syncs", "pageable uploads"):
            self.assertLessEqual(ours.counts[name], run(family, kind, "on,-fixes").counts[name], name)

    @parameterized.expand(CASES)
    @pytest.mark.any_card
    def test_the_tower_replays_a_graph_under_strict(self, family, kind):
        with mock.patch.object(graphs, "SIZES", (FITTING[kind],)):
            stock, ours = (run(family, kind, s) for s in ("off", "on,-fixes,+triton,+tower_graph,strict"))
        self.assertLessEqual({"triton", "tower_graph"}, ours.used)
        self.assertLess(distance(ours.result["embeddings"], stock.result["embeddings"]), 0.02)
        self.assertLess(ours.counts["launches"], stock.counts["launches"] - 50)

    @parameterized.expand(FAMILIES)
    def test_sglang_makes_this_cards_choices(self, family):
        stock = run(family, "images", "off")
        if IS_PRETEND:
            self.assertEqual(stock.attention, CARDS[os.environ["PRETEND_GPU"]].attention)
        uses_ipc = this_card() == "h100" and family.startswith("qwen3")
        self.assertEqual(stock.transport, "CudaIpcTensorTransportProxy" if uses_ipc else "Tensor")


@needs_gpu
@needs_sglang
class TestTowers(TestCase):
    GRID = ((1, 8, 12), (2, 10, 6))

    def counted(self, family, setting):
        with parts.setting(setting):
            tower = parts.build_tower(family)
            arguments = parts.tower_inputs(tower, self.GRID)
            tower(*arguments)
            with counting() as counts:
                return tower(*arguments), counts, parts.used()

    @parameterized.expand(TOWERS)
    def test_nothing_waits_for_the_card(self, family):
        _, counts, _ = self.counted(family, "on")
        self.assertEqual((counts["syncs"], counts["pageable uploads"]), (0, 0))
        self.assertGreater(self.counted(family, "off")[1]["syncs"], 0)

    @parameterized.expand(TOWERS)
    def test_the_norm_patch_never_adds_a_launch(self, family):
        without = self.counted(family, f"on,-{family}_norm")[1]
        self.assertLessEqual(self.counted(family, "on")[1]["launches"], without["launches"])

    @parameterized.expand(TOWERS)
    def test_triton_fuses_every_norm(self, family):
        (stock, before, _), (ours, after, used) = (self.counted(family, s) for s in ("off", "on,+triton"))
        self.assertLessEqual({f"{family}_norm", "triton"}, used)
        self.assertLess(after["launches"], before["launches"])
        self.assertLess(distance(ours, stock), 0.02)


@needs_gpu
@needs_sglang
class TestHttpProcess(TestCase):
    @parameterized.expand(product(TOWERS[1:], ("images", "video")))
    def test_only_a_video_leaves_the_event_loop(self, family, kind):
        threads, pools = set(), set()

        def pool(*args, use=torch.cuda.use_mem_pool, **kwargs):
            pools.add(threading.current_thread().name)
            return use(*args, **kwargs)

        with processor_for(family, "on") as processor:
            step = "patchify_images" if kind == "images" else "patchify_video"
            make = getattr(patchify, step)

            def spy(*args):
                threads.add(threading.current_thread().name)
                return make(*args)

            with mock.patch.object(patchify, step, spy), mock.patch("torch.cuda.use_mem_pool", pool):
                asyncio.run(request(processor, kind))
            opens_a_pool = family != "glm4v" and not processor.sglang.keep_mm_features_on_device
        # SGLang 0.5 aborts if one thread ends a memory pool while another is inside one.
        is_old = importlib.metadata.version("sglang").startswith("0.")
        stays = kind == "images" or (is_old and opens_a_pool)
        own = "fastpath-video_0" if family == "glm4v" else "fastpath-media_0"  # for the CPU, and for the card
        self.assertEqual({name[:-1] for name in threads}, {("MainThread" if stays else own)[:-1]})
        self.assertLessEqual(pools, {"MainThread"} if is_old else threads)

    def test_video_that_decodes_on_the_card_shares_the_workers_thread(self):
        from sglang.srt.utils.video_decoder import VideoDecoderWrapper

        threads = []

        def spy(reader, indices, decode=VideoDecoderWrapper.get_frames_as_tensor):
            threads.append((threading.current_thread().name, (frames := decode(reader, indices)).is_cuda))
            return frames

        with (
            processor_for("qwen3_vl", "on") as processor,
            mock.patch.object(VideoDecoderWrapper, "get_frames_as_tensor", spy),
        ):
            asyncio.run(request(processor, "video"))
        [(thread, on_the_card)] = threads
        self.assertEqual(thread == "fastpath-media_0", on_the_card)
        self.assertTrue(on_the_card or this_card() == "rocm", "torchcodec did not decode on the GPU")

    @parameterized.expand(FAMILIES)
    def test_only_the_cpu_kernel_that_will_run_is_built(self, family):
        with (
            mock.patch.object(kernel.Kernel, "build", autospec=True) as build,
            processor_for(family, "on") as processor,
        ):
            path.build_model(processor)
        self.assertEqual(len({call.args for call in build.call_args_list}), 2 * (family == "glm4v"))

    @parameterized.expand(["on", "on,-media_cache", "exact,+video_time"])
    def test_the_same_pixels_with_other_timing_have_another_identity(self, setting):
        frames = [picture(112, 84, seed) for seed in range(4)]
        parts.start_ranks()
        transport = "cpu" if this_card() == "rocm" else "cuda_ipc"
        with (
            parts.setting(setting),
            contextlib.closing(parts.Processor("qwen2_5_vl", mm_feature_transport=transport)) as processor,
        ):

            def delivered(duration):
                clip = encode_image(
                    frames[0], "GIF", save_all=True, append_images=frames[1:], duration=duration
                )
                output = asyncio.run(processor.process(processor.family.prompt(0, 1), [], [clip]))
                return tuple(path.deliver(processor, output)[0])

            quick, slow, *again = map(delivered, (500, 2000, 500, 500))
        self.assertEqual((len(quick), quick != slow, again), (len(slow), True, [quick] * 2))

    def test_a_stray_placeholder_does_not_hang(self):
        with processor_for("qwen2_5_vl", "on") as processor:
            stray = processor.process(processor.family.prompt(1) + "<|image_pad|>", IMAGES[:1])
            with self.assertRaisesRegex(ValueError, "more image or video placeholders"):
                asyncio.run(asyncio.wait_for(stray, 60))

    def test_a_cancelled_video_holds_no_cuda_ipc_lease(self):
        parts.start_ranks()
        transport = "cpu" if this_card() == "rocm" else "cuda_ipc"  # SGLang has no IPC on ROCm
        with (
            parts.setting("on"),
            contextlib.closing(parts.Processor("qwen3_vl", mm_feature_transport=transport)) as processor,
        ):
            made, finish = threading.Event(), threading.Event()

            def slow(*args, identify=identity.identify):
                made.set()
                finish.wait(60)
                return identify(*args)

            async def scenario():
                task = asyncio.create_task(request(processor, "video"))
                await asyncio.to_thread(made.wait, 60)
                task.cancel()
                await asyncio.wait([task])
                finish.set()
                output = await request(processor, "video")
                leased = cuda_ipc.leases(processor)
                processor.contents(output)
                return leased

            with mock.patch.object(identity, "identify", slow):
                self.assertLessEqual(asyncio.run(scenario()), 1)
            self.assertEqual((made.is_set(), cuda_ipc.unreturned_leases(processor)), (True, 0))


@needs_gpu
@needs_sglang
class TestScheduler(TestCase):
    @parameterized.expand(product(TOWERS[1:], ("images", "video")))
    def test_chunks_take_one_pass_and_return_their_leases(self, family, kind):
        from sglang.srt.managers import mm_schedule, scheduler  # noqa: F401 (the patch arrives with it)

        outputs, passes = [], []
        for setting, cache in (("off", 1 << 30), ("exact", 0)):
            with processor_for(family, setting) as processor:
                model = path.build_model(processor)
                model.visual.register_forward_hook(
                    lambda _, args, out, s=setting: passes.append((s, len(out)))
                )
                mm_schedule.init_mm_embedding_cache(cache)
                ids, inputs = path.deliver(processor, asyncio.run(request(processor, kind)))
                starts = [0, *range(0, len(ids), 32)]  # it is retracted after its first chunk
                outputs.append([path.embed(model, (ids, inputs, at, at + 32)) for at in starts])
                self.assertEqual("encode_once" in parts.used(), setting == "exact")
                self.assertEqual(cuda_ipc.unreturned_leases(processor), 0)
        assert_identical(*outputs)
        once, ours = ([rows for side, rows in passes if side == name] for name in ("off", "exact"))
        self.assertEqual(ours, once[:1] + once)

    @parameterized.expand(product((4, 256), (0, 3)))
    def test_decode_positions_take_one_launch_and_no_sync(self, size, drafts):
        parts.start_ranks()
        step = steps.decode_step(steps.decoding_requests(size, random.Random(size)), "cuda", drafts=drafts)
        stock = step()
        with parts.setting("exact"), counting() as counts:
            ours = step()
        assert_identical(ours, stock, strides=True)
        self.assertEqual([counts[name] for name in ("launches", "syncs", "pageable uploads")], [1, 0, 0])
