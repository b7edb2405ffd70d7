"""SGLang's model of a chat message drops the options beside and inside an `image_url` or `video_url`."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.decoded import url_of
from sglang_vl_fastpath.patches.families import family_of
from sglang_vl_fastpath.patches.fixes.call import Options
from sglang_vl_fastpath.patches.fixes.request_options import FIELDS, for_all, of_one, picked

_KEPT_BY_STOCK = ("fps", "max_frames")  # inside `video_url`


def convert(site: Site, self: upstream.Chat, request: object, raw_request: object = None) -> object:
    """They go into the request's fields as lists, which only `request_options` reads for our models."""
    converted, _ = result = site.original(self, request, raw_request)
    body = getattr(raw_request, "_json", None)  # which FastAPI has parsed
    if not isinstance(body, dict) or not family_of(
        getattr(getattr(self.tokenizer_manager, "mm_processor", None), "_processor", None)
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
