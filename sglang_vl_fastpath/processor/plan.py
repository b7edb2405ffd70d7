"""What is to become of one image or video. A plan is made from its header, before any pixel is decoded."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from torchvision.transforms import InterpolationMode

from sglang_vl_fastpath.common.media import Kind, SizeHW
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig


@dataclass(frozen=True)
class VideoProbe:
    """What is known of a video before it is decoded."""

    num_frames: int
    fps: float  # on average
    size_hw: SizeHW  # with square pixels, if `pixel_shape` is on
    # A `list` of frames is sampled and sized as a file is. `ready` frames go to transformers as they came.
    origin: Literal["file", "list", "ready"] = "file"
    timestamps: tuple[float, ...] | None = None  # of each frame, if the rate varies
    shown_at: tuple[float, ...] | None = None  # the same, for a model that takes every rate to be steady
    fixes: frozenset[str] = frozenset()  # the fixes that have acted so far
    stored_hw: SizeHW | None = None  # the size at which it is decoded, if its pixels are not square
    flip_axis: int | None = None  # the axis to mirror after decoding, counted from the last
    shown_hw: SizeHW | None = None  # with square pixels whatever the fixes, if they are not square
    is_sized: bool = False  # whether these are frames that qwen-vl-utils has resized already

    @property
    def duration(self) -> float:
        return self.num_frames / self.fps

    def timestamp_of(self, index: int) -> float:
        return self.timestamps[index] if self.timestamps else index / self.fps


class Resize(NamedTuple):
    size_hw: SizeHW
    filter: InterpolationMode = InterpolationMode.BICUBIC


@dataclass(frozen=True)
class Plan:
    """Take these frames, resize them by `pre_resize`, and then do what transformers' processor would."""

    processor_config: HfProcessorConfig
    source_hw: SizeHW  # as it is decoded
    pre_resize: Resize | None = None
    frame_indices: tuple[int, ...] = (0,)
    timestamps: tuple[float, ...] = ()  # of those frames, in seconds
    seconds_per_grid: float | None = None  # between two time steps, for a model whose positions count time
    fixes: frozenset[str] = frozenset()  # the fixes that act on the item
    flip_axis: int | None = None
    shown_hw: SizeHW | None = None  # as a viewer shows the source, if that is not how it is decoded
    whole_hw: SizeHW | None = None  # the whole video's `size_hw`, in a plan for some of its time steps

    @property
    def kind(self) -> Kind:
        return self.processor_config.kind

    @property
    def size_hw(self) -> SizeHW:
        """The size that the model sees."""
        if self.whole_hw:
            return self.whole_hw
        before = self.pre_resize.size_hw if self.pre_resize else self.source_hw
        return self.processor_config.resized_hw(before, len(self.frame_indices))

    @property
    def frames_a_step(self) -> int:
        return self.processor_config.temporal_patch_size

    @property
    def grid(self) -> tuple[int, int, int]:
        config = self.processor_config
        height, width = self.size_hw
        steps = math.ceil(len(self.frame_indices) / self.frames_a_step)
        return steps, height // config.patch_size, width // config.patch_size

    @property
    def num_patches(self) -> int:
        return math.prod(self.grid)

    @property
    def num_tokens(self) -> int:
        return self.num_patches // self.processor_config["merge_size"] ** 2

    def of_steps(self, steps: Iterable[int]) -> Self:
        """Returns the plan for these time steps of a video. The times stay with the whole."""
        length = self.frames_a_step
        indices = [index for step in steps for index in self.frame_indices[step * length :][:length]]
        return replace(self, frame_indices=tuple(indices), timestamps=(), whole_hw=self.size_hw)
