"""Gathers a request's own limits on its media, which stock ignores in silence.

`image_limits.py` and `video_limits.py` follow them, within the server's.
"""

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
_FOLLOWED = {
    "image": _PIXELS,
    "video": (*_PIXELS, "total_pixels", "fps", "sample_fps", "max_frames", "nframes"),
}
# The rest of qwen-vl-utils' options
_RESIZED = ("resized_height", "resized_width")
_REFUSED = {"image": _RESIZED, "video": (*_RESIZED, "min_frames", "video_start", "video_end", "raw_fps")}
_LEAST = {
    "fps": 1e-6,
    "sample_fps": 1e-6,
    "max_frames": 2,
    "nframes": 2,
    "min_pixels": 0,
    "size's shortest_edge": 0,
}
_EDGES = ("shortest_edge", "longest_edge")
_OURS = "sglang_vl_fastpath"  # among an item's own options: the caches see it, and stock does not read it


def gather(call: Call, request: upstream.Request | None) -> None:
    for kind, some in call.media.items():
        shared, call.options[kind] = for_all(request, kind), []
        for place, given in enumerate(some):
            own = _own(given)
            options = of_one(shared, place, len(some)) | picked(own, kind) | picked(own.get(_OURS), kind)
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


def check(options: Options, kind: str) -> None:
    for key, value in options.items():
        if key in _REFUSED[kind]:
            raise ValueError(f"The option {key} is not supported. These are: {', '.join(_FOLLOWED[kind])}.")
        if key != "size":
            _check_number(key, value)
        elif not isinstance(value, Mapping) or value.keys() - _EDGES:
            raise ValueError(f"size may have {' and '.join(_EDGES)}, and cannot be {value!r:.60}.")
        else:
            for edge, pixels in value.items():
                _check_number(f"size's {edge}", pixels)


def _check_number(name: str, value: Any) -> None:
    least = _LEAST.get(name, 1)
    if type(value) not in (int, float) or not least <= value < 1 << 62:
        start = ", from 2 on" * (least == 2)
        raise ValueError(f"{name} must be a positive number{start}, and not {value!r:.40}.")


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
