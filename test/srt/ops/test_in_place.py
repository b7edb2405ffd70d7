"""The ops that write through bare addresses: gradients, overlapping arguments and interrupts."""

import threading
import time
from unittest import mock

import torch
from parameterized import parameterized

from sglang_vl_fastpath import ops
from sglang_vl_fastpath.ops import threads
from support import TestCase

LAYOUT = ops.vision_layout([(1, 4, 4)], 2, table=(4, "bilinear"))
FRAMES = torch.zeros(1, 3, 28, 28, dtype=torch.uint8)
# The call, and its tensors' shapes. The first is overwritten.
CALLS = [
    ("add_rms_norm", ops.add_rms_norm, [(4, 8), (4, 8), (8,)]),
    ("add_layer_norm", ops.add_layer_norm, [(4, 8), (4, 8), (8,), (8,)]),
    ("add_pos_embed", lambda x, table: ops.add_pos_embed(x, table, LAYOUT), [(16, 8), (16, 8)]),
    ("patchify", lambda out, table: ops.patchify(FRAMES, table, 14, 2, 2, out), [(4, 1176), (3, 256)]),
]


class TestArguments(TestCase):
    @parameterized.expand(CALLS)
    def test_a_tensor_that_needs_a_gradient_is_refused(self, _, call, shapes):
        for chosen in range(len(shapes)):
            tensors = [torch.randn(shape, requires_grad=i == chosen) for i, shape in enumerate(shapes)]
            with torch.enable_grad(), self.assertRaisesRegex(ValueError, "needs a gradient"):
                call(*tensors)
            call(*tensors)

    @parameterized.expand(CALLS)
    def test_autograd_notices_an_overwritten_tensor(self, _, call, shapes):
        tensors = [torch.randn(shape) for shape in shapes]
        with torch.enable_grad():
            loss = (torch.ones(1, requires_grad=True) * tensors[0]).sum()
            call(*tensors)
            self.assertRaisesRegex(RuntimeError, "modified by an inplace", loss.backward)

    @parameterized.expand(CALLS)
    def test_an_argument_inside_the_output_is_refused(self, _, call, shapes):
        for chosen in range(1, len(shapes)):
            tensors = [torch.randn(shape) for shape in shapes]
            tensors[chosen] = tensors[0].view(-1)[: tensors[chosen].numel()].view(shapes[chosen])
            self.assertRaisesRegex(ValueError, "must not share memory", call, *tensors)

    def test_strided_frames_that_reach_into_the_output_are_refused(self):
        memory = torch.zeros(3, 4 * 1176)
        frames = memory.view(torch.uint8)[None, :, :784].unflatten(2, (28, 28))
        with self.assertRaisesRegex(ValueError, "must not share memory"):
            ops.patchify(frames, torch.zeros(3, 256), 14, 2, 2, memory[1].view(4, 1176))


class TestSplit(TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("torch.get_num_threads", return_value=2))

    @parameterized.expand([(KeyboardInterrupt,), (ValueError,)])
    def test_no_helper_is_at_work_once_the_caller_has_left(self, error):
        caller, busy, done = threading.current_thread(), threading.Event(), []

        def work(start, stop):
            if threading.current_thread() is caller:
                busy.wait(60)
                raise error
            busy.set()
            time.sleep(0.2)
            done.append(start)

        self.assertRaises(error, threads.split, work, 8, 1 << 30)
        finished = len(done)
        time.sleep(0.3)
        self.assertEqual((finished > 0, len(done)), (True, finished))

    def test_a_helpers_error_reaches_the_caller(self):
        caller, failed = threading.current_thread(), threading.Event()

        def work(start, stop):
            if threading.current_thread() is not caller:
                failed.set()
                raise ZeroDivisionError
            failed.wait(60)

        self.assertRaises(ZeroDivisionError, threads.split, work, 8, 1 << 30)
