"""What transformers' image or video processor will do to pixels, read from its settings."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from sglang_vl_fastpath.common.families import PROCESSORS

Sides = tuple[int, int]  # height and width

EVERY_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(3, 1)
_KNOWN = {name for family in PROCESSORS for name in (*family.image_processors, *family.video_processors)}
_NORMALISATION = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_SIZING = ("size", "min_pixels", "max_pixels", "do_resize", "resample", "cap_pixels_per_frame")
_PATCHING = ("patch_size", "merge_size", "temporal_patch_size")
_WITHOUT_EFFECT = ("fps", "min_frames", "max_frames", "do_sample_frames", "return_metadata")
_UNDERSTOOD = {*_NORMALISATION, *_SIZING, *_PATCHING, *_WITHOUT_EFFECT}


@dataclass(frozen=True)
class Form:
    kind: str  # image or video
    part: Any  # transformers' processor for that kind
    options: Mapping[str, Any]  # that each call gives it

    def __getitem__(self, name: str) -> Any:
        return self.options[name] if name in self.options else getattr(self.part, name, None)

    def changed(self, **options: object) -> Self:
        return replace(self, options={**self.options, **options})

    @property
    def patch(self) -> int:
        return self["patch_size"]

    @property
    def factor(self) -> int:
        """The multiple to which a side is rounded."""
        return self.patch * self["merge_size"]

    @property
    def temporal(self) -> int:
        return self["temporal_patch_size"]

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the most pixels. Zero stands for one that is missing."""
        size = self["size"] if hasattr(self["size"], "get") else {}
        least, most = size.get("shortest_edge"), size.get("longest_edge")
        return self["min_pixels"] or least or 0, self["max_pixels"] or most or 0

    @property
    def counts_the_clip(self) -> bool:
        """Whether its bounds are for all frames together. GLM's then count an image twice."""
        return _size_rule(type(self.part).resize)[1]

    def final_size(self, sides: Sides, frames: int = 1) -> Sides:
        """By transformers' own rule. It is only an estimate unless the form is plain."""
        if not (self["do_resize"] and all(self.bounds)):
            return sides
        rule, clip = _size_rule(type(self.part).resize)[0], {}
        if self.counts_the_clip:
            count = frames if self.kind == "video" else self.temporal
            clip = {"num_frames": count, "temporal_factor": self.temporal}
        least, most = self.bounds
        return rule(
            height=sides[0], width=sides[1], factor=self.factor, min_pixels=least, max_pixels=most, **clip
        )

    @functools.cached_property
    def why_not_plain(self) -> str | None:
        """None if it is a look-up, and its resize is `final_size`."""
        return self.why_no_look_up or (
            "cap_pixels_per_frame is set" if self["cap_pixels_per_frame"] else None
        )

    @functools.cached_property
    def why_no_look_up(self) -> str | None:
        """None if it does no more than resize, look each byte up in `table`, and cut patches."""
        kind = type(self.part)
        # SGLang's GPU subclasses give their parent's very bits.
        own = kind.__base__ if kind.__module__.endswith(".exact_gpu_image_preprocess") else kind
        if f"{own.__module__}:{own.__name__}" not in _KNOWN:  # type: ignore[union-attr]
            return f"{kind.__name__} is not a processor that we know"
        if any(map(callable, vars(self.part).values())):
            return "a method of the processor is hooked"
        if unknown := self.options.keys() - _UNDERSTOOD.intersection(self.part.valid_kwargs.__annotations__):
            return f"we do not know the option {min(unknown)}"
        if not (self["do_resize"] and all(self.bounds) and (self["do_rescale"] or self["do_normalize"])):
            return "resizing or scaling is switched off"
        return None

    @functools.cached_property
    def table(self) -> torch.Tensor:
        """transformers' own arithmetic on every byte, so that looking one up gives the same bits."""
        settings = (tuple(one) if isinstance(one := self[name], list) else one for name in _NORMALISATION)
        return self.part.rescale_and_normalize(EVERY_BYTE.view(1, 3, 1, 256), *settings).reshape(3, 256)

    @functools.cached_property
    def settings(self) -> str:
        """All that shapes its result."""
        own = {name: value for name, value in vars(self.part).items() if not name.startswith("_")}
        return repr(sorted((own | dict(self.options)).items()))


@functools.cache
def _size_rule(resize: Callable[..., object]) -> tuple[Callable[..., Sides], bool]:
    """The function, and whether it takes a number of frames."""
    rule = getattr(sys.modules[resize.__module__], "smart_resize", smart_resize)
    return rule, "num_frames" in inspect.signature(rule).parameters
