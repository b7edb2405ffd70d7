"""Streams a clip through SGLang's decoder, with stock's own code choosing the frames and their size."""

import copy
import os
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from sglang_vl_fastpath.media.frames import Decode, Stream, copy_frame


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

    def dry_reader(self) -> Any:
        """A reader that notes which frames stock asks for, and gives it their shape without any data."""
        dry = copy.copy(self._reader)
        dry.get_frames_as_tensor = self._note
        return dry

    def fill(
        self, out: torch.Tensor, transform: Callable[[list[torch.Tensor]], torch.Tensor], batch: int = 1
    ) -> torch.Tensor:
        """Decode the noted frames, and write the `transform` of each `batch` to their places in `out`."""
        job = getattr(self._reader, "fastpath_job", None)
        stream, target = iter(self._stream), out.numpy()
        while some := dict(islice(stream, batch)):
            if job is not None:
                job.raise_if_closed()
            for position, frame in zip(some, transform(list(some.values())).numpy()):
                copy_frame(target[position], frame)
        return out

    def _note(self, indices: list[int]) -> torch.Tensor:
        if hasattr(self._reader, "_check_batch_size"):  # from 1.0 on; the limit is on the whole clip
            self._reader._check_batch_size(len(indices))
        decoders = self._reader._num_decode_threads
        if decoders <= 0:
            decoders = min(os.cpu_count() or 8, 16)  # as many as stock, so each decodes the same frames
        self._is_shared_out = min(decoders, len(indices)) > 1
        self._stream = Stream(self._open, indices, decoders)
        sample = self._stream.sample
        self.frame_pixels = sample.shape[0] * sample.shape[1]
        return torch.empty((len(indices), *sample.shape), dtype=sample.dtype, device="meta")

    def _open(self) -> Decode:
        """As in stock, the reader's own decoder serves only if it is the only one."""
        decoder = self._reader._decoder
        if self._is_shared_out:
            decoder = type(decoder)(self._reader._source, **self._reader._tc_kwargs)
        return lambda indices: decoder.get_frames_at(indices).data
