"""Finds the media options that a later SGLang has and we do not know.

`tools/check_release.py --record` writes down the names that each supported release has.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from sglang_vl_fastpath.common import known_options
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import limits, upstream
from sglang_vl_fastpath.processor.call import Call

# Each of these is followed here or by the parts of SGLang that we call, or is for other models.
_OF_A_REQUEST = {
    *("rid", "text", "input_ids", "image_data", "video_data", "audio_data", "embedding_add_special_tokens"),
    *("mm_content_hashes", "mm_processor_kwargs", *limits.FIELDS.values()),
}
_OF_AN_ITEM = {
    "url",
    "preprocess_kwargs",
    "content_hash",
    "detail",
    "max_dynamic_patch",
    "max_long_side_pixel",
}
_PLAIN = (type(None), bool, int, float, str)


def of_the_server(owner: Any) -> list[str]:
    """Those that are set. They are only worth a warning, since the trial shows whether they matter."""
    known, envs = known_options.load(), load(upstream.Environment).envs
    names = {*inspect.signature(type(owner.server_args)).parameters, *filter(str.isupper, dir(envs))}
    unknown = frozenset(filter(known_options.is_about_media, names - known.flags))
    found = [f"--{name.replace('_', '-')}" for name in _set_fields(owner.server_args, unknown)]
    found += [name for name in unknown if name.isupper() and getattr(envs, name).is_set()]
    for config in (owner.image_config, owner.video_config):
        found += _set_keys(config, _unknown_in_requests(owner.fastpath_base)[1])
    return sorted(found)


def of_a_request(call: Call) -> str | None:
    fields, keys = _unknown_in_requests(call.owner.fastpath_base)  # type: ignore[attr-defined]
    found = [*_set_fields(call.request, fields)]
    for kind, items in call.media.items():
        for options in (*limits.sources_for(call.request, kind), *map(limits.own_options, items)):
            found += _set_keys(options, keys)
        for item in items:
            names = getattr(item, "__dataclass_fields__", {}).keys() - _OF_AN_ITEM
            found += _set_fields(item, frozenset(names)) if names else ()
    return min(found, default=None)


@functools.cache
def _unknown_in_requests(processor: type) -> tuple[frozenset[str], frozenset[str]]:
    """The fields of a request and the keys of its options that SGLang's processor names and we do not."""
    homes = {
        sys.modules[base.__module__] for base in processor.__mro__ if base.__module__.startswith("sglang.")
    }
    if sampler := getattr(sys.modules[processor.__module__], "smart_nframes", None):
        homes.add(upstream.home_of(sampler))
    texts, attributes = known_options.mentioned_in(map(inspect.getsource, homes))
    fields = filter(known_options.is_about_media, (texts | attributes) - _OF_A_REQUEST)
    followed = (name for kind in limits.FIELDS for name in limits.names_for(kind))
    return frozenset(fields), frozenset(texts.difference(known_options.load().keys, followed))


def _set_keys(options: object, names: frozenset[str]) -> list[str]:
    given = options.items() if isinstance(options, Mapping) else ()
    return [key for key, value in given if key in names and value is not None and value is not False]


def _set_fields(record: object, names: frozenset[str]) -> Iterator[str]:
    for name, default in _defaults(type(record), names):  # type: ignore[arg-type]
        value = getattr(record, name, default)
        if value != default if isinstance(default, _PLAIN) else value:
            yield name


@functools.cache
def _defaults(record: type, names: frozenset[str]) -> list[tuple[str, object]]:
    return [
        (name, one.default) for name, one in inspect.signature(record).parameters.items() if name in names
    ]
