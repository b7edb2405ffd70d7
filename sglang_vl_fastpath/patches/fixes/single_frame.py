"""A time step of Qwen's takes two frames, and stock refuses a clip that has one."""

import functools
from types import SimpleNamespace
from typing import Any

import torch

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import wrap_decoder
from sglang_vl_fastpath.patches.fixes.call import Call

TIMES = [0.0, 0.0]
_HINT = "The video has one frame. Send it as an image, or start the server with +single_frame."


def correct(call: Call, reader: upstream.Reader) -> bool:
    """Whether `reader` now has its frame twice."""
    if len(reader) != 1:
        return False
    if not call.patch.corrects("single_frame"):
        call.hint = _HINT
        return False
    wrap_decoder(reader, _Twice)
    return True


class _Twice:
    """Stands in for torchcodec's decoder or decord's, and decodes where that would have."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def __len__(self) -> int:
        return len(TIMES)

    def __getitem__(self, index: int) -> object:
        return self._decoder[0]

    def get_frames_at(self, indices: list[int]) -> SimpleNamespace:
        return SimpleNamespace(data=self._frame.repeat(len(indices), 1, 1, 1))

    def get_batch(self, indices: list[int]) -> object:
        return self._decoder.get_batch([0] * len(indices))

    @functools.cached_property
    def _frame(self) -> torch.Tensor:
        return self._decoder.get_frames_at([0]).data
