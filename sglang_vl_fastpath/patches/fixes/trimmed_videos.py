"""A Matroska file that was cut without encoding it again may start with packets from before the cut.

They have no time and cannot be decoded. Stock counts them, and so takes the clip to last for ages.
"""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from sglang_vl_fastpath.media import in_order
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import has_packets, wrap_decoder
from sglang_vl_fastpath.patches.fixes.call import Call


def correct(call: Call, reader: upstream.Reader) -> None:
    start = getattr(getattr(reader._decoder, "metadata", None), "begin_stream_seconds", None)
    if start is None or start > in_order.EARLIEST or not in_order.is_matroska(reader._source):
        return
    if not has_packets(call.patch.sibling("trimmed_videos")):
        return
    times = in_order.known_times(reader._source)
    end = reader._decoder.metadata.end_stream_seconds
    if times and end > times[0] and call.patch.corrects("trimmed_videos"):
        wrap_decoder(reader, partial(_FromTheCut, frames=len(times), rate=len(times) / (end - times[0])))


class _FromTheCut:
    """Stands in for torchcodec's decoder, which lists the packets without a time first."""

    def __init__(self, decoder: Any, frames: int, rate: float) -> None:
        self._decoder, self._skipped = decoder, len(decoder) - frames
        self.metadata = copy.copy(decoder.metadata)
        self.metadata.average_fps = round(rate, 6)

    def __len__(self) -> int:
        return len(self._decoder) - self._skipped

    def get_frames_at(self, indices: list[int]) -> SimpleNamespace:
        return self._decoder.get_frames_at([int(index) + self._skipped for index in indices])
