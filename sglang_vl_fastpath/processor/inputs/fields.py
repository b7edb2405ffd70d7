"""Finds the items and the options in the fields of SGLang's request."""

from collections.abc import Mapping
from typing import Any

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.inputs.options import SentOptions, option_names

CONFIG_FIELDS: Mapping[Kind, str] = {"image": "images_config", "video": "video_config"}
OPTION_FIELDS = ("mm_processor_kwargs", *CONFIG_FIELDS.values())
TENANT_FIELDS = ("cache_salt", "extra_key")
LISTS_OF_NUMBERS = ("size", "image_mean", "image_std")  # the options whose one value may be a list


def is_empty(field: object) -> bool:
    """Returns whether a field holds no media. SGLang itself writes `[None]` for a batch's row without any."""
    if isinstance(field, list):
        return all(map(is_empty, field))
    return field is None or (isinstance(field, str | bytes) and not field)


def items_in(field: object) -> list[object]:
    """Returns the items in a field such as `image_data`."""
    items = field if isinstance(field, list) else [field]
    return [item for item in items if not is_empty(item)]


def url_of(sent: object) -> object:
    """Returns an item without its options."""
    if isinstance(sent, dict):
        return sent.get("url", sent.get("image", sent))
    return getattr(sent, "url", sent)


def tenant_of(request: object) -> object:
    """Returns what keeps clients' cached media apart."""
    return [getattr(request, name, None) for name in TENANT_FIELDS]


def has_salt_that_sglang_lacks(request: object) -> bool:
    """Returns whether the request has a salt, and no field for one, as on the routes that embed."""
    return any(getattr(request, name, None) and not hasattr(type(request), name) for name in TENANT_FIELDS)


def option_sources(request: object, kind: Kind) -> list[Mapping[str, Any]]:
    """Returns the dicts that have options for all of a request's items of this kind. A later one wins."""
    general = _as_mapping(getattr(request, "mm_processor_kwargs", None))
    own = general.get(kind), general.get(f"{kind}s_kwargs"), getattr(request, CONFIG_FIELDS[kind], None)
    return [general, *map(_as_mapping, own)]


def shared_options(request: object, kind: Kind) -> SentOptions:
    """Returns the options for all of a request's items of this kind. A list has a value for each item."""
    options: SentOptions = {}
    for source in option_sources(request, kind):
        options |= pick_options(source, kind)
    return options


def own_fields(sent: object) -> Mapping[str, Any]:
    """Returns all that an item says beside its URL."""
    if isinstance(sent, dict):
        return {**_as_mapping(sent.get("preprocess_kwargs")), **sent}
    return {"detail": getattr(sent, "detail", None), **_as_mapping(getattr(sent, "preprocess_kwargs", None))}


def pick_options(source: object, kind: Kind) -> SentOptions:
    """Returns those entries of a dict that set one of our options."""
    entries = _as_mapping(source)
    return {name: entries[name] for name in option_names(kind) if _is_set(name, entries.get(name))}


def options_at(shared: SentOptions, index: int, count: int) -> SentOptions:
    """Returns the shared options for one of `count` items, which gets its own value of each list."""
    options = {}
    for name, value in shared.items():
        if is_listed(name, value) and len(value) == count:
            value = value[index]
        if _is_set(name, value):
            options[name] = value
    return options


def is_listed(name: str, value: object) -> bool:
    """Returns whether the value is a list with one entry for each item, as qwen-vl-utils gives `fps`."""
    if not isinstance(value, list):
        return False
    if name not in LISTS_OF_NUMBERS or not all(type(entry) in (int, float) for entry in value):
        return True
    return name == "size" and len(value) != 2  # two numbers are a height and a width


def as_listed(name: str, values: list[Any]) -> list[Any]:
    """Returns one value for each item, in a form in which two sizes do not pass for a height and a width."""
    return [[value] if name == "size" and type(value) in (int, float) else value for value in values]


def _is_set(name: str, value: object) -> bool:
    if isinstance(value, list):
        return bool(value)
    return value is not None and not (name == "detail" and value == "auto")


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
