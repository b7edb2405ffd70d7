"""A request's own limits on its media, which stock ignores in silence. The plans follow them."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.form import Form
from sglang_vl_fastpath.processor.plan import STEP

Options = dict[str, Any]  # as a client has sent them

FIELDS = {"image": "images_config", "video": "video_config"}
_PIXELS = ("size", "min_pixels", "max_pixels")
_RESIZED = ("resized_height", "resized_width")
_FOLLOWED = {
    "image": (*_PIXELS, *_RESIZED),
    "video": (
        *_PIXELS,
        *_RESIZED,
        "total_pixels",
        "fps",
        "sample_fps",
        "max_frames",
        "nframes",
        "min_frames",
        "num_frames",
    ),
}
_SWITCHES = {
    "do_resize": "keeps_its_size",
    "do_sample_frames": "takes_every_frame",
}  # each counts if it is false
# transformers' other options. We follow none, so one must say what the server does anyway.
_OTHERS = (
    *(
        "do_rescale",
        "rescale_factor",
        "do_normalize",
        "image_mean",
        "image_std",
        "do_convert_rgb",
        "resample",
    ),
    *("do_center_crop", "crop_size", "do_pad", "pad_size", "patch_size", "merge_size", "temporal_patch_size"),
    *("cap_pixels_per_frame", "max_image_size", "max_duration"),
)
_ONLY_WITH_A_SWITCH = ("crop_size", "pad_size")  # which is itself refused
_WORDS = {"true": True, "false": False, "bicubic": 3}  # the last is Pillow's number for that filter
_OF_A_KIND = {"image": ("do_resize", "detail"), "video": (*_SWITCHES, "video_metadata")}
_LOW_DETAIL = (512, 512)  # what OpenAI's `detail: "low"` may cost at most
_REFUSED = {"image": (), "video": ("video_start", "video_end")}  # stock would answer about the whole clip
_SLOWEST = 1e-6  # frames a second
_FEWEST_FRAMES = 2
_EDGES = ("shortest_edge", "longest_edge")
_SIDES = ("height", "width")


class Limits(NamedTuple):
    """On one item. None sets no limit."""

    min_pixels: float | None = None
    max_pixels: float | None = None
    shortest_edge: float | None = None  # these two are `size`, which counts as in transformers
    longest_edge: float | None = None
    total_pixels: float | None = None
    fps: float | None = None
    sample_fps: float | None = None
    max_frames: float | None = None
    nframes: float | None = None
    min_frames: float | None = None
    keeps_its_size: bool = False
    takes_every_frame: bool = False

    @property
    def has_sampling(self) -> bool:
        return any((self.fps, self.max_frames, self.nframes))

    def frame_bounds(self, frames_in_a_size: int = 1) -> tuple[float, float]:
        """The least and the most pixels of one frame."""
        least = self.min_pixels or (self.shortest_edge or 0) / frames_in_a_size
        return least, min(self.max_pixels or math.inf, (self.longest_edge or math.inf) / frames_in_a_size)

    def share_of_the_total(self, frames: int) -> float:
        return (self.total_pixels or math.inf) * STEP / frames

    def most_frames(self, seconds: float | None = None) -> float:
        """Without the clip's duration, a rate is no limit."""
        exact = round(self.nframes / STEP) * STEP if self.nframes else math.inf
        return min(
            exact, seconds * self.fps if seconds and self.fps else math.inf, self.max_frames or math.inf
        )


def is_empty(field: object) -> bool:
    """Whether it holds no media. SGLang itself writes `[None]` for a row of a batch that has no image."""
    if isinstance(field, list):
        return all(map(is_empty, field))
    return field is None or (isinstance(field, str | bytes) and not field)


def items_in(field: object) -> list[Any]:
    return [item for item in (field if isinstance(field, list) else [field]) if not is_empty(item)]


def sent_for(request: upstream.Request | None, form: Form, items: list[object]) -> list[Options]:
    """For each item: the request's options, and over them its own."""
    shared = for_all(request, form.kind)
    return [
        _as_meant(form, of_one(shared, place, len(items)) | picked(own_options(one), form.kind))
        for place, one in enumerate(items)
    ]


def is_listed(key: str, value: object) -> bool:
    """Whether it has a value for each item. Some options are lists of numbers themselves."""
    if not isinstance(value, list):
        return False
    is_numbers = all(type(one) in (int, float) for one in value)
    return not (is_numbers and (key in ("image_mean", "image_std") or (key == "size" and len(value) == 2)))


def typed(options: Options, kind: str) -> Limits:
    _check(options, kind)
    return Limits(
        **{key: value for key, value in options.items() if key != "size"}, **options.get("size", {})
    )


def of_a_config(config: upstream.Config) -> Limits:
    """Those of the server's own settings that a request could give too."""
    return Limits(**{name: config[name] for name in Limits._fields if config.get(name)})


def url_of(given: object) -> object:
    """An item without its options."""
    if isinstance(given, dict):
        return given.get("url", given.get("image", given))
    return getattr(given, "url", given)


def for_all(request: object, kind: str) -> Options:
    return {
        key: value for source in sources_for(request, kind) for key, value in picked(source, kind).items()
    }


def sources_for(request: object, kind: str) -> tuple[object, ...]:
    """The places with options for all of a request's items. A later one wins."""
    general = _mapping(getattr(request, "mm_processor_kwargs", None))
    return general, general.get(kind), general.get(f"{kind}s_kwargs"), getattr(request, FIELDS[kind], None)


def names_for(kind: str) -> tuple[str, ...]:
    return *_FOLLOWED[kind], *_REFUSED[kind], *_OF_A_KIND[kind], *_OTHERS


def of_one(shared: Options, place: int, count: int) -> Options:
    """A list has a value for each item, as qwen-vl-utils gives `fps`."""
    values = {
        key: one[place] if is_listed(key, one) and len(one) == count else one for key, one in shared.items()
    }
    return {key: value for key, value in values.items() if _is_set(key, value)}


def picked(source: object, kind: str) -> Options:
    given = _mapping(source)
    return {key: given[key] for key in names_for(kind) if _is_set(key, given.get(key))}


def _is_set(key: str, value: object) -> bool:
    is_empty_list = isinstance(value, list) and not value
    return not (value is None or is_empty_list or (key == "detail" and value == "auto"))


def _as_meant(form: Form, sent: Options) -> Options:
    """Stock serves whatever they are, so clients spell them loosely. What changes nothing is left out."""
    options = _as_limits({key: value for key, value in sent.items() if key in _FOLLOWED[form.kind]})
    for key in sent.keys() - _FOLLOWED[form.kind]:
        if key == "detail":
            if isinstance(sent[key], list):
                raise ValueError(f"detail has {len(sent[key])} values, and needs one for each image.")
            if str(sent[key]).lower() == "low":
                low, own = math.prod(form.final_size(_LOW_DETAIL)), options.get("max_pixels", math.inf)
                options["max_pixels"] = min(low, own) if type(own) in (int, float) else own
        elif key in _SWITCHES:
            options |= {_SWITCHES[key]: True} if str(sent[key]).lower() in ("false", "0") else {}
        elif not (key in _ONLY_WITH_A_SWITCH or _is_as_served(form, key, sent[key])):
            options[key] = sent[key]
    if options.get("keeps_its_size") and form.kind == "video":
        options.setdefault("min_pixels", 1)
    return options


def _is_as_served(form: Form, key: str, value: Any) -> bool:
    value = _WORDS.get(value.lower(), _number(value)) if isinstance(value, str) else value
    with contextlib.suppress(TypeError, ValueError):
        return np.allclose(value, form[key] or 0, rtol=1e-4)
    return value == form[key]


def _as_limits(sent: Options) -> Options:
    options = that_set_a_limit(sent)
    if "num_frames" in options:  # transformers' name
        options.setdefault("nframes", options.pop("num_frames"))
    size = options.pop("size", {})
    if isinstance(size, int | float | list | tuple):
        size = dict(zip(_SIDES, size if isinstance(size, list | tuple) else [size]))
    if isinstance(size, Mapping):
        size = that_set_a_limit(size)
        options = {key: size.pop(key) for key in _PIXELS[1:] if key in size} | options
        _as_max_pixels(size, _SIDES, options)
    _as_max_pixels(options, _RESIZED, options)
    for key in options.keys() & {"max_frames", "nframes"}:
        if type(options[key]) in (int, float):
            options[key] = max(options[key], _FEWEST_FRAMES)
    return options | that_set_a_limit({"size": size})


def that_set_a_limit(options: Mapping[str, Any]) -> Options:
    numbers = {key: _number(value) for key, value in options.items()}
    return {key: value for key, value in numbers.items() if not _is_no_limit(value)}


def _as_max_pixels(given: Options, names: tuple[str, str], options: Options) -> None:
    """A height and a width give the most pixels, since no picture is to be squashed. One means a square."""
    if sides := [given.pop(name) for name in names if type(given.get(name)) in (int, float)]:
        options.setdefault("max_pixels", sides[0] * sides[-1])


def _number(value: object) -> Any:
    """Text is read as a number if it is one."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _is_no_limit(value: Any) -> bool:
    if type(value) in (int, float):
        return value <= 0 or value >= 1 << 62
    return value is None or (isinstance(value, str | Mapping) and not value)


def _check(options: Options, kind: str) -> None:
    for key, value in options.items():
        if key in _SWITCHES.values():
            continue
        if key not in _FOLLOWED[kind]:
            raise ValueError(f"The option {key} is not supported. These are: {', '.join(_FOLLOWED[kind])}.")
        if key != "size":
            _check_number(key, value)
        elif not isinstance(value, Mapping) or value.keys() - _EDGES:
            raise ValueError(f"size may have {', '.join((*_EDGES, *_SIDES))}, and cannot be {value!r:.60}.")
        else:
            for edge, pixels in value.items():
                _check_number(f"size's {edge}", pixels)


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, list):
        raise ValueError(f"{name} has {len(value)} values, and needs one for each item, or one for all.")
    least = _SLOWEST if name.endswith("fps") else 1
    if type(value) not in (int, float) or not value >= least:
        raise ValueError(f"{name} must be a number of at least {least}, and not {value!r:.40}.")


def own_options(given: object) -> Mapping[str, Any]:
    if isinstance(given, dict):
        return {**_mapping(given.get("preprocess_kwargs")), **given}
    return {"detail": getattr(given, "detail", None), **_mapping(getattr(given, "preprocess_kwargs", None))}


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
