"""Carries a request's own limits through the places where SGLang would lose them before our processor."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.cache.sources import key_of
from sglang_vl_fastpath.processor.limits import FIELDS, Options, for_all, of_one, own_options, picked, url_of

TENANT = "fastpath_tenant"  # among the options of an item that goes to an encoder server
_KEPT_BY_STOCK = ("fps", "max_frames")  # inside `video_url`


def tenant_of(request: upstream.Request) -> object:
    """What keeps clients' cached media apart. An embedding request has neither field."""
    return [getattr(request, name, None) for name in ("cache_salt", "extra_key")]


def convert(site: Site, self: upstream.Chat, request: object, raw_request: object = None) -> object:
    """SGLang's model of a chat message drops a part's options. They go into the request's fields as lists."""
    converted, _ = result = site.original(self, request, raw_request)
    body = getattr(raw_request, "_json", None)  # which FastAPI has parsed
    if not isinstance(body, dict) or not getattr(
        getattr(self.tokenizer_manager, "mm_processor", None), "fastpath", None
    ):
        return result
    for kind, field in FIELDS.items():
        items, parts = getattr(converted, f"{kind}_data") or [], list(_parts(body, kind))
        if any(options for _, options in parts):
            shared = for_all(converted, kind)
            each = [of_one(shared, n, len(items)) | own for n, own in enumerate(_in_order_of(items, parts))]
            lists = {key: [one.get(key) for one in each] for key in set().union(*each)}
            setattr(converted, field, {**(getattr(converted, field) or {}), **lists})
    return result


def _parts(body: Mapping[str, Any], kind: str) -> Iterator[tuple[object, Options]]:
    for message in _dicts(body.get("messages")):
        for part in _dicts(message.get("content")):
            if part.get("type") == (name := f"{kind}_url"):
                inside = picked(part.get(name), kind)
                dropped = {key: value for key, value in inside.items() if key not in _KEPT_BY_STOCK}
                yield url_of(part.get(name)), picked(part, kind) | dropped


def _dicts(value: object) -> list[dict[str, Any]]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _in_order_of(items: Sequence[object], parts: Sequence[tuple[object, Options]]) -> list[Options]:
    """A template may drop a message, or move one."""
    waiting: dict[str, deque[Options]] = defaultdict(deque)
    for url, options in parts:
        waiting[str(url)].append(options)
    return [some.popleft() if (some := waiting[str(url_of(item))]) else {} for item in items]


def pass_to_each_prompt(site: Site, self: upstream.Request, i: int) -> object:
    """Stock loses these when it splits a batch, or a request for several samples."""
    one = site.original(self, i)
    for name in FIELDS.values():
        if getattr(one, name, None) is None and getattr(self, name, None):
            setattr(one, name, getattr(self, name))
    return one


def pass_to_an_encoder(site: Site, self: object, request_obj: upstream.Request) -> object:
    """An encoder server gets only each item's own options. Its cache must also know whose item that is."""
    entries = site.original(self, request_obj)
    for kind in () if site.patch.idle else FIELDS:
        some = [entry for entry in entries if entry["modality"].name.lower() == kind]
        for place, entry in enumerate(some):
            if site.patch.sibling("request_options"):
                entry |= of_one(for_all(request_obj, kind), place, len(some)) | picked(
                    own_options(entry), kind
                )
            if site.patch.sibling("media_cache"):
                entry[TENANT] = key_of("tenant", tenant_of(request_obj))
    return entries
