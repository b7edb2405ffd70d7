"""Streams a clip through SGLang's decoder, with stock's own code choosing the frames and their size."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch

from sglang_vl_fastpath.ops.video import Decode, stream_frames


def can_stream(reader: Any) -> bool:
    """Whether `reader` is SGLang's own, decoding with torchcodec on the CPU."""
    from sglang.srt.utils import video_decoder

    if type(reader) is not video_decoder.VideoDecoderWrapper or "get_frames_as_tensor" in vars(reader):
        return False
    return video_decoder._BACKEND == "torchcodec" and not on_gpu(reader)


def on_gpu(reader: Any) -> bool:
    return getattr(reader, "_tc_kwargs", {}).get("device", "cpu") != "cpu"


class Clip:
    def __init__(self, reader: Any) -> None:
        # A copy, since stock closes the reader when its request is cancelled.
        self._reader = copy.copy(reader)
        self._indices: list[int] = []
        self._frame_bytes = 0

    def dry_reader(self) -> Any:
        """A reader that notes which frames stock asks for, and gives it their shape without any data."""
        dry = copy.copy(self._reader)
        dry.get_frames_as_tensor = self._note
        return dry

    def _note(self, indices: list[int]) -> torch.Tensor:
        if hasattr(self._reader, "_check_batch_size"):  # from 1.0 on; the limit is on the whole clip
            self._reader._check_batch_size(len(indices))
        first = self._reader._decoder.get_frames_at(indices[:1]).data
        self._indices, self._frame_bytes = list(indices), first.nbytes
        return torch.empty((len(indices), *first.shape[1:]), dtype=first.dtype, device="meta")

    def fill(self, out: torch.Tensor, transform: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Decode the noted frames, and write each one's `transform` to its place in `out`."""
        job = getattr(self._reader, "fastpath_job", None)
        decoders = self._reader._num_decode_threads
        if decoders <= 0:
            decoders = min(os.cpu_count() or 8, 16)  # as many as stock, so each decodes the same frames
        for position, frame in stream_frames(self._open, self._indices, decoders, self._frame_bytes):
            if job is not None:
                job.raise_if_closed()
            out[position : position + 1] = transform(frame)
        return out

    def _open(self, number: int) -> Decode:
        first = self._reader._decoder
        decoder = type(first)(self._reader._source, **self._reader._tc_kwargs) if number else first
        return lambda indices: decoder.get_frames_at(indices).data
