"""Finds the media options that a later SGLang has and we do not know.

`tools/check_release.py --record` writes down the names that each supported release has.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sglang_vl_fastpath.common import known_options
from sglang_vl_fastpath.common.media import KINDS
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs import fields
from sglang_vl_fastpath.processor.inputs.options import option_names

# The fields that are followed here or in the parts of SGLang that we call, or that are for other models
_KNOWN_REQUEST_FIELDS = {
    "image_data",
    "video_data",
    "mm_content_hashes",
    *fields.OPTION_FIELDS,
}
_KNOWN_ITEM_FIELDS = {
    "url",
    "preprocess_kwargs",
    "content_hash",
    "detail",
    "max_dynamic_patch",
    "max_long_side_pixel",
}
_SCALARS = (type(None), bool, int, float, str)


class _Unknown(NamedTuple):
    """The names that SGLang's processor uses and we do not."""

    request_fields: frozenset[str]
    option_keys: frozenset[str]


def in_server(sglang_processor: upstream.Processor) -> list[str]:
    """Returns the unknown flags that the server sets.

    They get a warning, and the trial shows if they matter.
    """
    server_args = sglang_processor.server_args
    envs = upstream.load(upstream.Environment).envs
    names = {*inspect.signature(type(server_args)).parameters, *filter(str.isupper, dir(envs))}
    unknown = frozenset(filter(known_options.is_about_media, names - known_options.load().flags))
    found = [f"--{name.replace('_', '-')}" for name in _set_fields(server_args, unknown)]
    found += [name for name in unknown if name.isupper() and getattr(envs, name).is_set()]
    for settings in (sglang_processor.image_config, sglang_processor.video_config):
        found += _set_keys(settings, _unknown_names(sglang_processor.__class__).option_keys)
    return sorted(found)


def in_request(ctx: RequestContext) -> str | None:
    """Returns the name of an unknown option that the request sets, or None."""
    unknown = _unknown_names(ctx.sglang_processor.__class__)
    found = list(_set_fields(ctx.request, unknown.request_fields))
    for kind, items in ctx.media.items():
        for options in (*fields.option_sources(ctx.request, kind), *map(fields.own_fields, items)):
            found += _set_keys(options, unknown.option_keys)
        for item in items:
            new_fields = getattr(item, "__dataclass_fields__", {}).keys() - _KNOWN_ITEM_FIELDS
            if new_fields:
                found += _set_fields(item, frozenset(new_fields))
    return min(found, default=None)


@functools.cache
def _unknown_names(processor_class: type) -> _Unknown:
    names = {base.__module__ for base in processor_class.__mro__ if base.__module__.startswith("sglang.")}
    modules = {sys.modules[name] for name in names}
    if sampler := getattr(sys.modules[processor_class.__module__], "smart_nframes", None):
        modules.add(upstream.module_of(sampler))
    strings, attributes = known_options.mentioned_in(map(inspect.getsource, modules))
    request_fields = filter(known_options.is_about_media, (strings | attributes) - _KNOWN_REQUEST_FIELDS)
    option_keys = strings.difference(known_options.load().keys, *map(option_names, KINDS))
    return _Unknown(frozenset(request_fields), frozenset(option_keys))


def _set_keys(options: Mapping[str, object] | None, names: frozenset[str]) -> list[str]:
    entries = (options or {}).items()
    return [name for name, value in entries if name in names and value is not None and value is not False]


def _set_fields(record: object, names: frozenset[str]) -> Iterator[str]:
    """Yields those of the named fields that differ from their defaults."""
    record_class: type = type(record)
    for name, default in _defaults(record_class, names):
        value = getattr(record, name, default)
        is_set = value != default if isinstance(default, _SCALARS) else bool(value)
        if is_set:
            yield name


@functools.cache
def _defaults(record_class: type, names: frozenset[str]) -> list[tuple[str, object]]:
    parameters = inspect.signature(record_class).parameters
    return [(name, parameter.default) for name, parameter in parameters.items() if name in names]
