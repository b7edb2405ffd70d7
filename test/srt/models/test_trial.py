"""The trial that guards our processor: where SGLang behaves otherwise, it gets the requests."""

import dataclasses
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from parameterized import parameterized
from torch.overrides import handle_torch_function, has_torch_function_unary

from releases import options
from releases.trees import Tree
from sglang_vl_fastpath.common import known_options
from sglang_vl_fastpath.processor.hooks import trial
from sglang_vl_fastpath.telemetry.metrics import STOCK_CALLS
from sglang_vl_fastpath.testing import parts
from sglang_vl_fastpath.testing.compare import assert_identical
from sglang_vl_fastpath.testing.families import TOWERS
from sglang_vl_fastpath.testing.samples import data_url, encode_image, gif_clip, picture
from support import TestCase, needs_sglang
from support.faults import serving

MEDIA = [encode_image(picture(200, 150))], [gif_clip(112, 84, 12)]


def another_filter():
    from sglang.srt.multimodal.processors import qwen_vl

    home = sys.modules[qwen_vl.smart_nframes.__module__]
    return mock.patch.object(home, "InterpolationMode", mock.Mock(BILINEAR=home.InterpolationMode.NEAREST))


def other_frames():
    from sglang.srt.multimodal.processors import qwen_vl

    backwards = mock.Mock(wraps=np, int64=np.int64, unique=lambda numbers: numbers[::-1].copy())
    return mock.patch.object(sys.modules[qwen_vl.smart_nframes.__module__], "np", backwards)


def a_new_field():
    from sglang.srt.multimodal.processors.base_processor import BaseMultimodalProcessor

    def collect(*args, stock=BaseMultimodalProcessor.collect_mm_items_from_processor_output, **kwargs):
        for item in (items := stock(*args, **kwargs)):
            item.model_specific_data["new"] = 1
        return items

    return mock.patch.object(BaseMultimodalProcessor, "collect_mm_items_from_processor_output", collect)


@needs_sglang
class TestTrial(TestCase):
    def setUp(self):
        super().setUp()
        parts.start_ranks()
        self.enterContext(mock.patch.object(trial, "_verdicts", {}))

    @parameterized.expand(TOWERS)
    def test_it_passes_and_counts_as_no_call(self, family):
        with (
            mock.patch.object(trial, "_contents", wraps=trial._contents) as runs,
            serving(family, "on") as ours,
        ):
            self.assertEqual((parts.used(), runs.call_count), (set(), 4))
            self.assertIsNotNone(ours.sglang.fastpath)

    @parameterized.expand(
        [(another_filter, "of the video"), (other_frames, "of the video"), (a_new_field, "of the image")]
    )
    def test_another_behaviour_leaves_the_requests_to_sglang(self, change, named):
        with change():
            with serving("qwen2_5_vl", "off") as processor:
                expected = processor.prepared(*MEDIA)
            with (
                self.assertLogs("sglang_vl_fastpath", "WARNING") as logs,
                serving("qwen2_5_vl", "on") as ours,
            ):
                assert_identical(ours.prepared(*MEDIA), expected)
                self.assertEqual(parts.used(), {"qwen_mrope"})
        self.assertRegex("\n".join(logs.output), f"qwen_processor is not used: in a trial, .*{named}")

    def test_the_installed_release_has_no_option_that_we_do_not_know(self):
        import sglang

        self.assertEqual(options.unknown(Tree("installed", Path(sglang.__file__).parent)), [])

    def test_a_request_with_a_new_option_goes_to_sglang_and_is_counted(self):
        from sglang.srt.managers.io_struct import ImageData

        newer = dataclasses.make_dataclass("ImageData", [("tiles", int, 1)], bases=(ImageData,))
        url = data_url(MEDIA[0][0])
        with serving("qwen3_vl", "on") as processor, mock.patch.object(STOCK_CALLS, "add") as counter:
            processor.prepared([newer(url)], images_config={"no_option_of_sglangs": 1, "truncation": True})
            counter.assert_not_called()
            with self.assertLogs("sglang_vl_fastpath") as log:
                processor.prepared([newer(url, tiles=4)])
        counter.assert_any_call(1, "qwen_processor")
        self.assertRegex(str(log.output), "the request sets tiles")

    @parameterized.expand([("--mm-io-worker-num", "mm_io_worker_num"), ("SGLANG_IMAGE_MAX_PIXELS",) * 2])
    def test_a_server_that_sets_one_gets_a_warning_and_our_processor(self, shown, name):
        known = known_options.load()
        known.flags.remove(name)
        self.enterContext(mock.patch.object(known_options, "load", return_value=known))
        self.enterContext(mock.patch.dict(os.environ, SGLANG_IMAGE_MAX_PIXELS="99999"))
        with (
            self.assertLogs("sglang_vl_fastpath", "WARNING") as log,
            serving("qwen3_vl", "on", mm_io_worker_num=3) as processor,
        ):
            processor.prepared(*MEDIA)
            self.assertIn("qwen3_video_size", parts.used())
        self.assertRegex(str(log.output), f"we do not know {shown}\\. ")

    @parameterized.expand(TOWERS)
    def test_it_pins_no_memory(self, family):
        """That would open a CUDA context on the first GPU, whichever the server is meant to use."""
        pinned = []

        def pin_memory(tensor):
            if has_torch_function_unary(tensor):  # as torch's own method does
                return handle_torch_function(pin_memory, (tensor,), tensor)
            pinned.append(tensor.shape)
            return tensor

        with mock.patch.object(torch.Tensor, "pin_memory", pin_memory), serving(family, "on") as processor:
            self.assertEqual(pinned, [])
            processor.prepared(*MEDIA)
            self.assertIn("media_cache", parts.used())

    def test_a_processor_is_sglangs_again_after_revert(self):
        import sglang_vl_fastpath

        with serving("qwen3_vl", "off") as processor:
            expected = processor.prepared(*MEDIA)
        with serving("qwen3_vl", "on") as processor:
            sglang_vl_fastpath.revert()
            assert_identical(processor.prepared(*MEDIA), expected)

    def test_the_rust_server_finds_sglangs_own_class(self):
        from sglang.srt.environ import envs
        from sglang.srt.managers import multimodal_processor

        with serving("qwen2_5_vl", "on") as processor:
            config, ours = processor.config.hf_config, type(processor.sglang)
            self.assertIs(multimodal_processor.get_mm_processor_cls(config), ours)
            with envs.SGLANG_RUST_SERVER.override(True):
                self.assertIs(multimodal_processor.get_mm_processor_cls(config), ours.fastpath_base)
