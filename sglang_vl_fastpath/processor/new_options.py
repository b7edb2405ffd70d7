"""Finds a media option that a later SGLang has and we do not know, since no trial can see one.

An option is SGLang's if the code that our processor stands in for mentions its name.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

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
# The words in the supported releases' code that could be a key of a dict, and that need nothing more of us
_KEYS = {
    *resources.files(__package__).joinpath("known_keys.txt").read_text().split(),
    *(name for kind in limits.FIELDS for name in limits.names_for(kind)),
}
_OF_A_SERVER = {
    *(
        "allow_local_media_files",
        "allow_private_media_hosts",
        "allowed_local_media_paths",
        "media_url_timeout",
    ),
    *("allowed_media_domains", "media_url_max_file_size_mb", "trust_mm_content_hashes", "mm_process_config"),
    *("image_processor_backend", "disable_fast_image_processor", "mm_feature_transport", "mm_io_worker_num"),
    *(
        "mm_processor_worker_num",
        "mm_preprocess_cache_size_mb",
        "mm_enable_dp_encoder",
        "rl_on_policy_target",
    ),
    *("base_gpu_id", "chat_template", "device", "dtype", "host", "skip_tokenizer_init", "tp_size"),
    *("tokenizer_worker_num", "keep_mm_feature_on_device"),
    *("SGLANG_IMAGE_MAX_PIXELS", "SGLANG_MM_AVOID_RETOKENIZE", "SGLANG_RESIZE_RESAMPLE"),
    *("SGLANG_USE_IPC_POOL_HANDLE_CACHE", "SGLANG_MM_PRECOMPUTE_HASH"),
}
_PLAIN = (type(None), bool, int, float, str)


class _Mentions(NamedTuple):
    texts: frozenset[str]  # which may be the keys of a dict
    names: frozenset[str]  # the texts and the attributes


@functools.cache
def _mentions(processor: type) -> _Mentions:
    homes = {
        sys.modules[base.__module__] for base in processor.__mro__ if base.__module__.startswith("sglang.")
    }
    if sampler := getattr(sys.modules[processor.__module__], "smart_nframes", None):
        homes.add(upstream.home_of(sampler))
    nodes = [node for home in homes for node in ast.walk(ast.parse(inspect.getsource(home)))]
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    texts = frozenset(one for one in constants if isinstance(one, str) and one.isidentifier())
    return _Mentions(texts, texts | {node.attr for node in nodes if isinstance(node, ast.Attribute)})


def of_the_server(owner: Any) -> str | None:
    """The first one that is set."""
    mentions, envs = _mentions(owner.fastpath_base), load(upstream.Environment).envs
    unknown = mentions.names - _OF_A_SERVER
    flags = (f"--{name.replace('_', '-')}" for name in _set_fields(owner.server_args, unknown))
    variables = {name: getattr(envs, name) for name in unknown.intersection(dir(envs)) if name.isupper()}
    changed = (name for name, one in variables.items() if one.is_set() and one.get() != one.default)
    parts = (owner._processor.image_processor, owner._processor.video_processor)
    keys = mentions.texts.difference(_KEYS, *(part.valid_kwargs.__annotations__ for part in parts))
    configured = (
        key for config in (owner.image_config, owner.video_config) for key in _set_keys(config, keys)
    )
    return min([*flags, *changed, *configured], default=None)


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
    return _mentions(processor).names - _OF_A_REQUEST, _mentions(processor).texts - _KEYS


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
