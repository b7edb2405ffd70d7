"""Gathers a request's own limits on its media, which stock ignores in silence.

`image_limits.py` and `video_limits.py` follow them, within the server's.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import FrameList, url_of
from sglang_vl_fastpath.patches.fixes.call import Call, Options

FIELDS = {"image": "images_config", "video": "video_config"}
_PIXELS = ("size", "min_pixels", "max_pixels")
_RESIZED = ("resized_height", "resized_width")
_FOLLOWED = {
    "image": (*_PIXELS, *_RESIZED),
    "video": (*_PIXELS, *_RESIZED, "total_pixels", "fps", "sample_fps", "max_frames", "nframes"),
}
_REFUSED = {"image": (), "video": ("video_start", "video_end")}  # stock would answer about the whole clip
_SLOWEST = 1e-6  # frames a second
_FEWEST_FRAMES = 2
_EDGES = ("shortest_edge", "longest_edge")
_SIDES = ("height", "width")
_OURS = "sglang_vl_fastpath"  # among an item's own options: the caches see it, and stock does not read it


def gather(call: Call, request: upstream.Request | None) -> None:
    for kind, some in call.media.items():
        shared, call.options[kind] = for_all(request, kind), []
        for place, given in enumerate(some):
            own = _own(given)
            sent = of_one(shared, place, len(some)) | picked(own, kind) | picked(own.get(_OURS), kind)
            options = as_meant(sent)
            is_ignored = any(key not in own for key in options) or options.keys() - _known_to_stock(
                call, given
            )
            is_raw = given is not None and not call.owner._is_preprocessed_input(given)
            if is_ignored and is_raw and call.patch.corrects("request_options"):
                check(options, kind)
                some[place] = _with_options(given, kind, options)
                call.limited[id(some[place])] = given, options
            else:
                options = {}
            call.options[kind].append(options)


def pass_to_each_prompt(site: Site, self: upstream.Request, i: int) -> object:
    """Stock loses these when it splits a batch, or a request for several samples."""
    one = site.original(self, i)
    for name in FIELDS.values():
        if getattr(one, name, None) is None and getattr(self, name, None):
            setattr(one, name, getattr(self, name))
    return one


def pass_to_an_encoder(site: Site, self: object, request_obj: upstream.Request) -> object:
    """An encoder server gets only each item's own options."""
    entries = site.original(self, request_obj)
    for kind in () if site.patch.idle else FIELDS:
        some = [entry for entry in entries if entry["modality"].name.lower() == kind]
        for place, entry in enumerate(some):
            entry |= of_one(for_all(request_obj, kind), place, len(some)) | picked(_own(entry), kind)
    return entries


def for_all(request: upstream.Request | None, kind: str) -> Options:
    general = _mapping(getattr(request, "mm_processor_kwargs", None))
    sources = (general, general.get(f"{kind}s_kwargs"), getattr(request, FIELDS[kind], None))
    return {key: value for source in sources for key, value in picked(source, kind).items()}


def of_one(shared: Options, place: int, count: int) -> Options:
    """A list has a value for each item, as qwen-vl-utils gives `fps`."""
    values = {k: v[place] if isinstance(v, list) and len(v) == count else v for k, v in shared.items()}
    return {key: value for key, value in values.items() if value is not None}


def picked(source: object, kind: str) -> Options:
    given = _mapping(source)
    return {key: given[key] for key in (*_FOLLOWED[kind], *_REFUSED[kind]) if given.get(key) is not None}


def as_meant(sent: Options) -> Options:
    """Stock serves whatever they are, so clients spell them loosely. What sets no limit is left out."""
    options = _limits(sent)
    size = options.pop("size", {})
    if isinstance(size, int | float | list | tuple):
        size = dict(zip(_SIDES, size if isinstance(size, list | tuple) else [size]))
    if isinstance(size, Mapping):
        size = _limits(size)
        options = {key: size.pop(key) for key in _PIXELS[1:] if key in size} | options
        _as_max_pixels(size, _SIDES, options)
    _as_max_pixels(options, _RESIZED, options)
    for key in options.keys() & {"max_frames", "nframes"}:
        if type(options[key]) in (int, float):
            options[key] = max(options[key], _FEWEST_FRAMES)
    return options | _limits({"size": size})


def _limits(options: Mapping[str, Any]) -> Options:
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


def check(options: Options, kind: str) -> None:
    for key, value in options.items():
        if key in _REFUSED[kind]:
            raise ValueError(f"The option {key} is not supported. These are: {', '.join(_FOLLOWED[kind])}.")
        if key != "size":
            _check_number(key, value)
        elif not isinstance(value, Mapping) or value.keys() - _EDGES:
            raise ValueError(f"size may have {', '.join((*_EDGES, *_SIDES))}, and cannot be {value!r:.60}.")
        else:
            for edge, pixels in value.items():
                _check_number(f"size's {edge}", pixels)


def _check_number(name: str, value: Any) -> None:
    least = _SLOWEST if name.endswith("fps") else 1
    if type(value) not in (int, float) or not value >= least:
        raise ValueError(f"{name} must be a number of at least {least}, and not {value!r:.40}.")


def _known_to_stock(call: Call, given: object) -> set[str]:
    """Among a video's own options. GLM-4.6V's sampler takes a rate, and does not use it."""
    if not call.is_glm or isinstance(url_of(given), FrameList):
        return set()
    return {"max_frames", "fps"} if call.is_for("Glm4vProcessor") else {"max_frames"}


def _own(given: object) -> Mapping[str, Any]:
    if isinstance(given, dict):
        return {**_mapping(given.get("preprocess_kwargs")), **given}
    return _mapping(getattr(given, "preprocess_kwargs", None))


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _with_options(given: Any, kind: str, options: Options) -> object:
    own = {
        key: value for key, value in _own(given).items() if key not in ("url", "image", "preprocess_kwargs")
    }
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        return dataclasses.replace(given, preprocess_kwargs=own | {_OURS: options})
    data = getattr(load(upstream.MediaTypes), f"{kind.title()}Data")
    return data(url_of(given), preprocess_kwargs=own | {_OURS: options})
