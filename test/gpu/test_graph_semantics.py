"""What a CUDA graph does. The pretend GPU must do the same, or the other tests of graphs prove nothing."""

import unittest

import torch
from parameterized import parameterized

from pretend_gpu.ledger import counting
from support import TestCase, needs_gpu
from support.cards import IS_PRETEND


def captured(work, pool=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
        result = work()
    return graph, result


@needs_gpu
class TestReplay(TestCase):
    def test_it_reads_the_buffers_anew_and_runs_no_python(self):
        x, calls = torch.ones(4, device="cuda"), []
        graph, result = captured(lambda: calls.append(1) or x.add_(1) * 2)
        self.assertEqual(x.tolist(), [1] * 4)  # a capture computes nothing
        x.fill_(5)
        graph.replay()
        self.assertEqual((result.tolist(), x.tolist(), calls), ([12] * 4, [6] * 4, [1]))

    def test_a_length_is_baked_in(self):
        x, length = torch.ones(8, device="cuda"), 3
        graph, total = captured(lambda: x[:length].sum(0, keepdim=True))
        length = 6
        graph.replay()
        self.assertEqual(total.item(), 3)

    def test_a_replaced_buffer_is_not_seen(self):
        x = old = torch.ones(2, device="cuda")
        graph, result = captured(lambda: x * 2)
        x = torch.zeros(2, device="cuda")
        graph.replay()
        self.assertEqual(result.tolist(), (old * 2).tolist())


@unittest.skipUnless(IS_PRETEND, "on a real GPU these faults are silent, or spoil the process")
class TestFaults(TestCase):
    @parameterized.expand(
        [
            ("item", lambda x: x.sum().item()),
            ("download", lambda x: x.tolist()),
            ("synchronize", lambda x: torch.cuda.synchronize()),
            ("pageable upload", lambda x: x.copy_(torch.ones(2), non_blocking=True)),
            ("host index", lambda x: x[torch.tensor([0, 1])]),
        ]
    )
    def test_a_capture_refuses(self, _, work):
        x = torch.ones(2, device="cuda")
        with self.assertRaisesRegex(RuntimeError, "not permitted when stream is capturing"):
            captured(lambda: work(x))

    def test_a_freed_buffer_is_caught(self):
        held = [torch.ones(2, device="cuda")]
        graph, _ = captured(lambda: held[0] * 2)
        held.clear()
        self.assertRaisesRegex(RuntimeError, "freed", graph.replay)

    def test_a_result_in_the_pool_is_lost_to_the_next_replay(self):
        x, pool = torch.ones(2, device="cuda"), torch.cuda.graph_pool_handle()
        (first, result), (second, _) = captured(lambda: x * 2, pool), captured(lambda: x * 3, pool)
        first.replay()
        self.assertEqual(result.tolist(), [2, 2])
        with counting() as counts:
            second.replay()
        self.assertEqual((result.isnan().tolist(), counts["launches"]), ([True, True], 1))
