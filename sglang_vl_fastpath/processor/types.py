"""The four shapes of an image or a video, in the order in which `pipeline.py` makes them.

MediaRequest -> LoadedMedia -> PlannedItem -> PreparedItem
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch
from PIL import Image

from sglang_vl_fastpath.common.media import Kind, SizeHW
from sglang_vl_fastpath.processor.inputs.options import NO_OPTIONS, MediaOptions
from sglang_vl_fastpath.processor.plan import Plan

FrameList = list | tuple | np.ndarray | torch.Tensor  # a video that arrives as frames, and not as a file
Identity = Mapping[str, object]  # the fields of SGLang's item by which its caches know it, such as `hash`

_Handle = TypeVar("_Handle")
_FEWEST_PIXELS = 100 * 100  # for a smaller image, a miss costs more than a later hit would save


@dataclass(frozen=True)
class MediaRequest:
    """What a client asks for: one of a request's images or videos, with its options."""

    kind: Kind
    index: int  # among the request's items of this kind
    sent: object  # as the request has it, which may be a record or a dict with options
    url: object  # `sent` without its options. This may also be bytes, an image or frames
    options: MediaOptions = NO_OPTIONS
    fixes: frozenset[str] = frozenset()  # the fixes that have acted so far
    page: int | None = None  # the number of the picture in a TIFF that has several pages


@dataclass(frozen=True)
class LoadedMedia:
    """An item whose bytes have been read."""

    request: MediaRequest
    content: bytes | Image.Image | FrameList | None  # None for a video that is read from `path`
    digest: str | None = None  # None if the bytes cannot stand for the result, which is then not cached
    path: str | None = None  # of a local video file
    file_size: int = 0
    artifact_key: str | None = None  # SGLang's name for an image and its options, on its artifact path


@dataclass(frozen=True)
class PlannedItem(Generic[_Handle]):
    """An item that the cache lacks, with the plan for it."""

    media: LoadedMedia
    key: str  # in the media cache
    plan: Plan
    handle: _Handle  # the open image or video. Once an image is decoded, its pixels
    matches_digest: bool  # whether the digested bytes are those that get decoded, so that others may share it
    cost: float = 0  # the seconds of work on it so far
    source_key: str | None = None  # stands for a video's pixels before they are decoded

    def metadata(self, grid: tuple[int, ...], byte_table: bytes | None = None) -> "ItemMetadata":
        plan = self.plan
        return ItemMetadata(
            key=self.key,
            kind=plan.kind,
            grid=grid,
            shown_hw=plan.shown_hw or plan.source_hw,
            byte_table=byte_table,
            timestamps=plan.timestamps,
            seconds_per_grid=plan.seconds_per_grid,
            fixes=plan.fixes,
            artifact_key=self.media.artifact_key,
            is_corrected=bool(plan.fixes or plan.pre_resize),
            cost=self.cost,
            source_key=self.source_key,
        )

    @property
    def is_tiny(self) -> bool:
        plan = self.plan
        size_hw = plan.pre_resize.size_hw if plan.pre_resize else plan.source_hw
        return plan.kind == "image" and math.prod(size_hw) < _FEWEST_PIXELS

    @property
    def is_worth_keeping(self) -> bool:
        return self.matches_digest and not self.is_tiny


@dataclass(frozen=True)
class ItemMetadata:
    """All that is known of a prepared image or video, apart from its feature."""

    key: str
    kind: Kind
    grid: tuple[int, ...]
    shown_hw: SizeHW  # the source's size, as a viewer shows it
    byte_table: bytes | None  # what each byte stands for, if the feature holds 8-bit pixels
    timestamps: tuple[float, ...]  # of each frame, in seconds
    seconds_per_grid: float | None
    fixes: frozenset[str]  # the fixes that acted on it
    artifact_key: str | None
    is_corrected: bool  # whether its pixels differ from those that stock makes under `artifact_key`
    cost: float  # the seconds that preparing it took
    source_key: str | None  # if its identity follows from its file and its plan, and not from its pixels

    @property
    def num_patches(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class PreparedItem:
    """The tower's input for one of SGLang's items, as it is cached and sent.

    It usually holds one image or video. Stock makes one item of all videos on Qwen2-VL and Qwen2.5-VL, and
    without `chat_prefix` so do we. `contents` then has an entry for each, in the order of their patches.
    """

    feature: torch.Tensor  # one row for each image patch
    contents: tuple[ItemMetadata, ...]
    identity: Identity | None = None  # None leaves the hashing to the scheduler

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(metadata.key for metadata in self.contents)

    @cached_property
    def _by_key(self) -> dict[str, tuple[int, ItemMetadata]]:
        found = {}
        first_row = 0
        for metadata in self.contents:
            found[metadata.key] = first_row, metadata
            first_row += metadata.num_patches
        return found

    def metadata_of(self, key: str) -> ItemMetadata:
        return self._by_key[key][1]

    def feature_of(self, key: str) -> torch.Tensor:
        """Returns the rows of one image or video."""
        if len(self.contents) == 1:
            return self.feature
        first_row, metadata = self._by_key[key]
        return self.feature[first_row : first_row + metadata.num_patches]
