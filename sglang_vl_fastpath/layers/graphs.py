"""A tower's `compute` as CUDA graphs, one for each bucket, in one memory pool.

All graphs read the same pixel and index buffers and write the same output buffer. Those lie outside the pool,
and nothing in the pool outlives a replay, so the graphs may run in any order, one at a time.
"""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from sglang_vl_fastpath.layers.flow import TowerFlow
from sglang_vl_fastpath.ops import buckets
from sglang_vl_fastpath.ops.buckets import Bucket

# In patches. Each is at most 25% more than the one before. 448 x 448 pixels are 784 or 1,024 patches.
SIZES = (832, 1024, 1280, 1600, 1984, 2464, 3072, 3840, 4800, 6000)


class TowerGraphs:
    def __init__(self, flow: TowerFlow, wanted: Sequence[Bucket], pixel_width: int) -> None:
        """Capture them. `wanted` is in the order in which to try them."""
        self.flow, self.buckets, self.pixel_width = flow, tuple(wanted), pixel_width
        most, style = max(bucket.patches for bucket in wanted), flow.style
        words = max(buckets.words(bucket, style) for bucket in wanted)
        self._pixels = torch.zeros(most, pixel_width, device=flow.device, dtype=flow.dtype)
        self._indices = torch.zeros(words, device=flow.device, dtype=torch.int32)
        self._output: torch.Tensor | None = None  # as wide as the first result turns out to be
        # Copies, since a tower may replace its own tables when it meets a larger image.
        cos, sin = flow.rotary(most // style.merge)
        self._rotary = cos.clone(), sin.clone()
        self._lock = threading.Lock()
        self._stream = torch.cuda.current_stream(flow.device)

        pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream(flow.device)
        side.wait_stream(self._stream)
        with torch.cuda.stream(side):  # this also restores the stream if a capture fails
            # Largest first, so that the others fit into the memory that it leaves in the pool.
            self._graphs = {
                bucket: self._capture(bucket, pool, side) for bucket in sorted(wanted, reverse=True)
            }
        self._stream.wait_stream(side)

    def run(self, pixels: torch.Tensor, grid: Sequence[Sequence[int]]) -> torch.Tensor | None:
        """The tower's output, or None if no bucket fits."""
        if len(pixels) > self.buckets[-1].patches:
            return None
        found = buckets.smallest_fit(tuple(map(tuple, grid)), self.buckets, self.flow.style)
        return self.replay(pixels, *found) if found else None

    def replay(self, pixels: torch.Tensor, bucket: Bucket, indices: np.ndarray) -> torch.Tensor:
        assert self._output is not None
        with self._lock:
            stream = torch.cuda.current_stream(self.flow.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)  # the last replay may still be using the buffers
                self._stream = stream
            self._load(pixels, bucket, indices)
            self._graphs[bucket].replay()
            return self._output[: len(pixels) // self.flow.style.merge**2].clone()

    def _load(self, pixels: torch.Tensor, bucket: Bucket, indices: np.ndarray) -> None:
        rows = len(pixels)
        self._pixels[:rows].copy_(pixels, non_blocking=True)
        if rows < bucket.patches:
            # FlashAttention multiplies the rows after a segment by 0, so an earlier call's NaN must go.
            self._pixels[rows : bucket.patches].zero_()
        # A new block for each call, since the card may not yet have read the last one. Torch reuses them.
        staged = torch.empty(len(indices), dtype=torch.int32, device="cpu", pin_memory=True)
        staged.numpy()[:] = indices
        self._indices[: len(indices)].copy_(staged, non_blocking=True)

    def _capture(self, bucket: Bucket, pool: object, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        style = self.flow.style
        smallest = buckets.pack([(1, style.merge, style.merge)], bucket, style)
        self._load(self._pixels.new_zeros(style.merge**2, self.pixel_width), bucket, smallest)
        layout = buckets.padded_layout(self._indices, bucket, style)
        arguments = self._pixels[: bucket.patches], layout, self._rotary
        shape = self.flow.compute(*arguments).shape  # kernels are compiled and tuned in their first call
        if self._output is None:
            self._output = self._pixels.new_empty(shape)
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may use the card meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            self._output[: shape[0]].copy_(self.flow.compute(*arguments))
        return graph
