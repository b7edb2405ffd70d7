"""Reads `video_metadata`, which says from where in a video a list of frames was taken."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator

_Number = Annotated[float, Field(ge=0, le=1e12)]


class FrameMetadata(BaseModel):
    """The fields of transformers' `VideoMetadata` on which the frames' times depend."""

    model_config = ConfigDict(frozen=True, from_attributes=True)

    fps: Annotated[float, Field(ge=1e-6, le=1e6)]  # of the whole video
    frames_indices: tuple[_Number, ...] | None = None  # None stands for consecutive frames from the start
    total_num_frames: _Number | None = None

    @field_validator("frames_indices", mode="before")
    @classmethod
    def _from_array(cls, indices: object) -> object:
        return indices.tolist() if isinstance(indices, np.ndarray | torch.Tensor) else indices

    def timestamps(self, count: int) -> tuple[float, ...]:
        """Returns the time of each of `count` frames, in seconds."""
        indices = range(count) if self.frames_indices is None else self.frames_indices
        if len(indices) != count:
            raise ValueError(f"video_metadata has {len(indices)} frames_indices for {count} frames.")
        if any(later < earlier for earlier, later in pairwise(indices)):
            raise ValueError("The frames_indices in video_metadata must not fall.")
        return tuple(index / self.fps for index in indices)

    @property
    def sampled_fps(self) -> float:
        """The rate of the listed frames, by which Qwen2.5-VL counts their time."""
        indices = self.frames_indices
        if not indices or indices[0] == indices[-1]:
            return self.fps
        span = indices[-1] - indices[0]
        step = span / (len(indices) - 1)
        total = self.total_num_frames
        if total and span < total <= span + 2 * step:  # they cover the video, as qwen-vl-utils' frames do
            return len(indices) / total * self.fps
        return self.fps / step


def as_item(sent: Any) -> object:
    """Returns qwen-vl-utils' pair of frames and metadata as an item with that option, or else `sent`."""
    if not isinstance(sent, tuple | list) or len(sent) != 2:
        return sent
    frames, metadata = sent
    if isinstance(frames, list | tuple | np.ndarray | torch.Tensor) and isinstance(metadata, Mapping):
        return {"url": frames, "video_metadata": metadata}
    return sent
