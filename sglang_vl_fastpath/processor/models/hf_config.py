"""Reads from the settings of transformers' image or video processor what it will do to pixels."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers import BaseImageProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.common.families import PROCESSORS
from sglang_vl_fastpath.common.media import Kind, SizeHW

EVERY_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(3, 1)  # a row for each channel

_KNOWN_CLASSES = {
    name for family in PROCESSORS for name in (*family.image_processors, *family.video_processors)
}
_NORMALISATION = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_SIZING = ("size", "min_pixels", "max_pixels", "do_resize", "resample", "cap_pixels_per_frame")
_PATCHING = ("patch_size", "merge_size", "temporal_patch_size")
_WITHOUT_EFFECT = ("fps", "min_frames", "max_frames", "do_sample_frames", "return_metadata")
_UNDERSTOOD = {*_NORMALISATION, *_SIZING, *_PATCHING, *_WITHOUT_EFFECT}


@dataclass(frozen=True)
class HfProcessorConfig:
    """One of transformers' image or video processors, with the arguments that each call gives it."""

    kind: Kind
    hf_media_processor: BaseImageProcessor
    kwargs: Mapping[str, object]

    def __getitem__(self, name: str) -> Any:
        """Returns a setting as a call would see it, or None."""
        if name in self.kwargs:
            return self.kwargs[name]
        return getattr(self.hf_media_processor, name, None)

    def with_kwargs(self, **kwargs: object) -> Self:
        return replace(self, kwargs={**self.kwargs, **kwargs})

    @property
    def patch_size(self) -> int:
        return self["patch_size"]

    @property
    def temporal_patch_size(self) -> int:
        return self["temporal_patch_size"]

    @property
    def factor(self) -> int:
        """The multiple to which a side is rounded. One token covers a square of this side."""
        return self.patch_size * self["merge_size"]

    @functools.cached_property
    def pixel_bounds(self) -> tuple[float, float]:
        """The least and the most pixels. Zero stands for a bound that is missing."""
        size = self["size"] if hasattr(self["size"], "get") else {}
        least = self["min_pixels"] or size.get("shortest_edge") or 0
        most = self["max_pixels"] or size.get("longest_edge") or 0
        return least, most

    @functools.cached_property
    def without_floor(self) -> Self:
        """The same config, but for a processor that enlarges nothing."""
        if not all(self.pixel_bounds):
            return self
        least = self.temporal_patch_size  # zero would switch the resize off
        config = self.with_kwargs(size={"shortest_edge": least, "longest_edge": self.pixel_bounds[1]})
        return config.with_kwargs(min_pixels=least) if self["min_pixels"] else config

    @property
    def bounds_count_all_frames(self) -> bool:
        """Whether the bounds are for all frames together. GLM's are, and count an image as two frames."""
        return _size_rule(type(self.hf_media_processor).resize)[1]

    def resized_hw(self, size_hw: SizeHW, num_frames: int = 1) -> SizeHW:
        """Returns the size after transformers' resize. It is only an estimate if `why_not_plain` is set."""
        if not (self["do_resize"] and all(self.pixel_bounds)):
            return size_hw
        rule, counts_frames = _size_rule(type(self.hf_media_processor).resize)
        of_the_clip = {}
        if counts_frames:
            of_the_clip["num_frames"] = num_frames if self.kind == "video" else self.temporal_patch_size
            of_the_clip["temporal_factor"] = self.temporal_patch_size
        height, width = size_hw
        least, most = self.pixel_bounds
        return rule(
            height=height, width=width, factor=self.factor, min_pixels=least, max_pixels=most, **of_the_clip
        )

    @functools.cached_property
    def why_not_plain(self) -> str | None:
        """Why we cannot do this processor's work ourselves, by `resized_hw` and `value_table`, or None."""
        if self.why_no_look_up:
            return self.why_no_look_up
        return "cap_pixels_per_frame is set" if self["cap_pixels_per_frame"] else None

    @functools.cached_property
    def why_no_look_up(self) -> str | None:
        """Why this processor may do more than resize, look each byte up in a table and cut
        patches, or None.
        """
        processor = self.hf_media_processor
        own_class = type(processor)
        # SGLang's GPU subclasses give their parent's very bits.
        is_gpu_subclass = own_class.__module__.endswith(".exact_gpu_image_preprocess")
        hf_class = own_class.__mro__[1] if is_gpu_subclass else own_class
        if f"{hf_class.__module__}:{hf_class.__name__}" not in _KNOWN_CLASSES:
            return f"{own_class.__name__} is not a processor that we know"
        if any(map(callable, vars(processor).values())):
            return "a method of the processor is hooked"
        if unknown := self.kwargs.keys() - _UNDERSTOOD.intersection(processor.valid_kwargs.__annotations__):
            return f"we do not know the option {min(unknown)}"
        if not (
            self["do_resize"] and all(self.pixel_bounds) and (self["do_rescale"] or self["do_normalize"])
        ):
            return "resizing or scaling is switched off"
        return None

    @functools.cached_property
    def value_table(self) -> torch.Tensor:
        """transformers' own result for every byte of each channel, so that a look-up gives the same bits."""
        settings = [self[name] for name in _NORMALISATION]
        hashable = [tuple(value) if isinstance(value, list) else value for value in settings]
        table = self.hf_media_processor.rescale_and_normalize(EVERY_BYTE.view(1, 3, 1, 256), *hashable)
        return table.reshape(3, 256)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A text with every setting that shapes the processor's result."""
        own = {
            name: value for name, value in vars(self.hf_media_processor).items() if not name.startswith("_")
        }
        return repr(sorted((own | dict(self.kwargs)).items()))


@functools.cache
def _size_rule(resize: Callable[..., object]) -> tuple[Callable[..., SizeHW], bool]:
    """Returns the `smart_resize` beside a processor's `resize`, and whether it takes a number of frames."""
    rule = getattr(sys.modules[resize.__module__], "smart_resize", smart_resize)
    return rule, "num_frames" in inspect.signature(rule).parameters
