"""The options that a request may set for an image or a video. Stock ignores nearly all of them in silence.

To add one:

1. Give `MediaOptions` a field. List a number in `_LIMITS`, where `_IMAGE_LIMITS` serves videos too. List an
   option that counts when it is false in `_FALSE_FLAGS`. Give any other a branch in `normalize`, and list it
   in `_OF_ONE_KIND`.
2. Follow it in `image/sizing.py` or `video/sampling.py`, by a field of the item's `Plan`.
3. If it changes an image's pixels without a `pre_resize`, include it in `is_corrected` in `patchify.py`.

The routes, the batches and the cache's keys follow by themselves.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sglang_vl_fastpath.common.media import Kind, SizeHW
from sglang_vl_fastpath.processor.inputs.frame_metadata import FrameMetadata
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig
from sglang_vl_fastpath.processor.models.sizing import FRAMES_A_STEP

SentOptions = dict[str, Any]  # as a client has written them

# The options whose values are numbers. Null, zero and a negative number set no limit.
_IMAGE_LIMITS = ("size", "min_pixels", "max_pixels", "resized_height", "resized_width")
_SAMPLING = ("fps", "sample_fps", "raw_fps", "max_frames", "nframes", "min_frames", "num_frames")
_LIMITS: Mapping[Kind, tuple[str, ...]] = {
    "image": _IMAGE_LIMITS,
    "video": (*_IMAGE_LIMITS, "total_pixels", *_SAMPLING),
}
# The options that count if they are false, each with the field that it then sets
_FALSE_FLAGS: Mapping[Kind, Mapping[str, str]] = {
    "image": {"do_resize": "keeps_its_size"},
    "video": {"do_resize": "keeps_its_size", "do_sample_frames": "takes_every_frame"},
}
_OF_ONE_KIND: Mapping[Kind, tuple[str, ...]] = {
    "image": ("detail",),
    "video": ("video_metadata", "video_start", "video_end"),
}
# transformers' other options. We follow none, so each is refused unless it says what the server does anyway.
_NOT_FOLLOWED = (
    "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "do_convert_rgb", "resample",
    "do_center_crop", "do_pad", "patch_size", "merge_size", "temporal_patch_size", "cap_pixels_per_frame",
    "max_image_size", "max_duration",
)  # fmt: skip
_WITHOUT_EFFECT = ("crop_size", "pad_size")  # each needs a switch that is itself refused
_WORDS = {"true": True, "false": False, "bicubic": 3}  # the last is Pillow's number for that filter
_LOW_DETAIL_HW = (512, 512)  # OpenAI's `detail: "low"` costs at most what an image of this size does
_EDGES = ("shortest_edge", "longest_edge")
_SIDES = ("height", "width")
_RESIZED_SIDES = ("resized_height", "resized_width")

_Count = Annotated[float | None, Field(ge=1)]
_Rate = Annotated[float | None, Field(ge=1e-6)]
_Seconds = Annotated[float | None, Field(ge=-math.inf)]  # which refuses NaN


class MediaOptions(BaseModel):
    """A request's options for one item. None sets no limit."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    min_pixels: _Count = None  # of an image, or of one frame
    max_pixels: _Count = None
    shortest_edge: _Count = None  # these two are `size`, which counts pixels as transformers does
    longest_edge: _Count = None
    total_pixels: _Count = None
    resized_height: _Count = None
    resized_width: _Count = None
    fps: _Rate = None
    sample_fps: _Rate = None  # the rate of a list of frames
    raw_fps: _Rate = None  # the rate by which a prompt states such frames' times, if that is another
    min_frames: _Count = None
    max_frames: _Count = None
    nframes: _Count = None
    video_start: _Seconds = None
    video_end: _Seconds = None
    video_metadata: FrameMetadata | None = None
    keeps_its_size: bool = False
    takes_every_frame: bool = False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Returns those of the server's own settings that a request could give too."""
        return cls.model_construct(
            **{name: settings[name] for name in cls.model_fields if settings.get(name)}
        )

    @property
    def is_set(self) -> bool:
        return any(vars(self).values())

    @property
    def names(self) -> list[str]:
        """Those that are set, as a client writes them."""
        sent_names = {field: name for name, field in _FALSE_FLAGS["video"].items()} | dict.fromkeys(
            _EDGES, "size"
        )
        return [sent_names.get(field, field) for field in self.model_dump(exclude_defaults=True)]

    @property
    def has_sampling(self) -> bool:
        return any((self.fps, self.min_frames, self.max_frames, self.nframes))

    @property
    def has_bounds(self) -> bool:
        return any(
            (self.min_pixels, self.max_pixels, self.shortest_edge, self.longest_edge, self.total_pixels)
        )

    @property
    def has_range(self) -> bool:
        return self.video_start is not None or self.video_end is not None

    @property
    def resized_hw(self) -> SizeHW | None:
        if self.resized_height and self.resized_width:
            return round(self.resized_height), round(self.resized_width)
        return None

    def frame_bounds(self, frames_in_size: int = 1) -> tuple[float, float]:
        """Returns the least and the most pixels of one frame, where `size` counts so many frames together."""
        least = self.min_pixels or (self.shortest_edge or 0) / frames_in_size
        most = min(self.max_pixels or math.inf, (self.longest_edge or math.inf) / frames_in_size)
        return least, most

    def share_of_total_pixels(self, num_frames: int) -> float:
        return (self.total_pixels or math.inf) * FRAMES_A_STEP / num_frames

    def most_frames(self, duration: float | None = None) -> float:
        """Returns the most frames that these options allow. Without a duration, `fps` sets no limit."""
        most = self.max_frames or math.inf
        if self.nframes:
            most = min(most, round(self.nframes / FRAMES_A_STEP) * FRAMES_A_STEP)
        if self.fps and duration:
            most = min(most, duration * self.fps)
        return most


NO_OPTIONS = MediaOptions()


def option_names(kind: Kind) -> tuple[str, ...]:
    """Returns the name of every option that we follow or refuse. Any other key is not ours."""
    return *_LIMITS[kind], *_FALSE_FLAGS[kind], *_OF_ONE_KIND[kind], *_NOT_FOLLOWED, *_WITHOUT_EFFECT


def normalize(config: HfProcessorConfig, sent: SentOptions) -> SentOptions:
    """Returns the options under the names of `MediaOptions`, without those that change nothing.

    Stock serves a request whatever its options are, so clients spell them loosely.
    """
    kind = config.kind
    options = _normalize_limits({name: value for name, value in sent.items() if name in _LIMITS[kind]})
    for name, value in sent.items():
        if name in _FALSE_FLAGS[kind]:
            if str(value).lower() in ("false", "0"):
                options[_FALSE_FLAGS[kind][name]] = True
        elif name == "detail":
            options |= _detail_as_max_pixels(config, value, options.get("max_pixels", math.inf))
        elif name == "video_start":
            options |= without_empty_limits({name: value})
        elif name == "video_end":  # zero is no "no limit" here, but an empty range
            options |= {name: _as_number(value)} if value != "" else {}
        elif name == "video_metadata":
            options[name] = _read_metadata(value)
        elif name not in (*_LIMITS[kind], *_WITHOUT_EFFECT) and not _is_as_served(config, name, value):
            raise ValueError(f"The option {name} is not supported. These are: {', '.join(_LIMITS[kind])}.")
    if _has_resized_sides(options):  # the makers resize to these first, and then pass `do_resize=False`
        options.pop("keeps_its_size", None)
    return options


def _has_resized_sides(options: SentOptions) -> bool:
    given = [name for name in _RESIZED_SIDES if name in options]
    if len(given) == 1:
        raise ValueError(
            f"{given[0]} was sent alone. Send both {' and '.join(_RESIZED_SIDES)}, or max_pixels."
        )
    return bool(given)


def _read_metadata(sent: object) -> FrameMetadata:
    if isinstance(sent, list):
        raise ValueError(f"video_metadata has {len(sent)} values, and needs one for each video.")
    try:
        return FrameMetadata.model_validate(sent)
    except ValidationError as error:
        first = error.errors()[0]
    place = "".join(f"'s {name}" for name in first["loc"][:1])
    raise ValueError(f"video_metadata{place} is not valid. {first['msg']}.")


def validate(options: SentOptions) -> MediaOptions:
    """Returns the normalised options as a model, or raises a ValueError that names the wrong one."""
    try:
        return MediaOptions(**options)
    except ValidationError as error:
        first = error.errors()[0]
    field, value = str(first["loc"][0]), first["input"]
    name = f"size's {field}" if field in _EDGES else field
    if isinstance(value, list):
        raise ValueError(f"{name} has {len(value)} values, and needs one for each item, or one for all.")
    raise ValueError(f"{name} cannot be {value!r:.40}. {first['msg']}.")


def without_empty_limits(options: Mapping[str, object]) -> SentOptions:
    """Returns the options that set a limit. A number that came as text is a number there."""
    numbers = {name: _as_number(value) for name, value in options.items()}
    return {name: value for name, value in numbers.items() if not _sets_no_limit(value)}


def _normalize_limits(sent: SentOptions) -> SentOptions:
    options = without_empty_limits(sent)
    if "num_frames" in options:  # transformers' name
        options.setdefault("nframes", options.pop("num_frames"))
    if "size" in options:
        size = options.pop("size")
        options = _unpack_size(size) | options
    for name in ("max_frames", "nframes"):
        if _is_number(options.get(name)):
            options[name] = max(options[name], FRAMES_A_STEP)
    return options


def _unpack_size(size: object) -> SentOptions:
    """Returns the options that `size` stands for.

    It may be a dict, a height and a width, or a square's side.
    """
    if isinstance(size, int | float):
        size = [size]
    if isinstance(size, list | tuple) and len(size) <= len(_SIDES):
        size = dict(zip(_SIDES, size))
    options: SentOptions = without_empty_limits(size) if isinstance(size, Mapping) else {"size": size}
    # transformers takes no height and width for these models, so they only limit the area. One is a square.
    if sides := [options.pop(name) for name in _SIDES if _is_number(options.get(name))]:
        options.setdefault("max_pixels", sides[0] * sides[-1])
    if options.keys() - {*_EDGES, "min_pixels", "max_pixels"}:
        raise ValueError(f"size may have {', '.join((*_EDGES, *_SIDES))}, and cannot be {size!r:.60}.")
    return options


def _detail_as_max_pixels(config: HfProcessorConfig, detail: object, max_pixels: Any) -> SentOptions:
    if isinstance(detail, list):
        raise ValueError(f"detail has {len(detail)} values, and needs one for each image.")
    if str(detail).lower() != "low" or not _is_number(max_pixels):
        return {}
    return {"max_pixels": min(max_pixels, math.prod(config.resized_hw(_LOW_DETAIL_HW)))}


def _is_as_served(config: HfProcessorConfig, name: str, value: Any) -> bool:
    """Returns whether the option has the value that the server's processor has anyway."""
    if isinstance(value, str):
        value = _WORDS.get(value.lower(), _as_number(value))
    with contextlib.suppress(TypeError, ValueError):
        return np.allclose(value, config[name] or 0, rtol=1e-4)
    return value == config[name]


def _as_number(value: object) -> object:
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _sets_no_limit(value: Any) -> bool:
    if _is_number(value):
        return value <= 0 or value >= 1 << 62
    return value is None or (isinstance(value, str | Mapping) and not value)
