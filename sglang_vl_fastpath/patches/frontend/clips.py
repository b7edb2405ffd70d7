"""Streams a clip through SGLang's decoder, with stock's own code choosing the frames and their size."""

import copy
import os
from collections.abc import Callable
from itertools import islice
from typing import cast

import torch

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.frames import Decode, Stream, copy_frame
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes import long_videos


def can_stream(reader: upstream.Reader) -> bool:
    """Whether `reader` is SGLang's own, decoding with torchcodec on the CPU."""
    decoding = load(upstream.Decoding)
    if type(reader) is not decoding.VideoDecoderWrapper or "get_frames_as_tensor" in vars(reader):
        return False
    return decoding._BACKEND == "torchcodec" and not on_gpu(reader)


def on_gpu(reader: upstream.Reader) -> bool:
    return (
        load(upstream.Decoding)._BACKEND == "torchcodec" and reader._tc_kwargs.get("device", "cpu") != "cpu"
    )


class _Shape(torch.Tensor):
    """Frames without any data. Beside a GPU, SGLang 0.5.22 pins whatever it has resized."""

    def pin_memory(self, *args: object, **kwargs: object) -> torch.Tensor:
        return self


class Clip:
    def __init__(self, reader: upstream.Reader, patch: AppliedPatch) -> None:
        # A copy, since stock closes the reader when its request is cancelled.
        self._reader = copy.copy(reader)
        self._patch, self._is_limited, self._is_long = patch, patch.traits["limits_decoded_bytes"], False

    def dry_reader(self) -> upstream.Reader:
        """A reader that notes which frames stock asks for, and gives it their shape without any data."""
        dry = copy.copy(self._reader)
        dry.get_frames_as_tensor = self._note
        return dry

    def fill(
        self, out: torch.Tensor, transform: Callable[[list[torch.Tensor]], torch.Tensor], batch: int = 1
    ) -> torch.Tensor:
        """Decode the noted frames, and write the `transform` of each `batch` to their places in `out`."""
        if self._is_long:
            long_videos.check_resized(out.nbytes)
        stream, target = iter(self._stream), out.numpy()
        while some := dict(islice(stream, batch)):
            job.raise_if_cancelled()
            for position, frame in zip(some, transform(list(some.values())).numpy()):
                copy_frame(target[position], frame)
        return out

    def _note(self, indices: list[int]) -> torch.Tensor:
        decoders = self._reader._num_decode_threads
        if decoders <= 0:
            decoders = min(os.cpu_count() or 8, 16)  # as many as stock, so each decodes the same frames
        if self._is_limited:
            reader = cast(upstream.LimitedReader, self._reader)
            self._is_long = long_videos.check_frames(self._patch, reader, len(indices), decoders)
        self._is_shared_out = min(decoders, len(indices)) > 1
        self._stream = Stream(self._open, indices, decoders)
        sample = self._stream.sample
        self.frame_pixels = sample.shape[0] * sample.shape[1]
        return torch.empty((len(indices), *sample.shape), dtype=sample.dtype, device="meta").as_subclass(
            _Shape
        )

    def _open(self) -> Decode:
        """As in stock, the reader's own decoder serves only if it is the only one."""
        decoder = self._reader._decoder
        if self._is_shared_out:
            decoder = type(decoder)(self._reader._source, **self._reader._tc_kwargs)
        return lambda indices: decoder.get_frames_at(indices).data
