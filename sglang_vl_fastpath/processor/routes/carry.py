"""Carries a body's options and salt into the request that a route has made of it, and finds lost media."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, cycle
from typing import Any, Self

from sglang_vl_fastpath.common.media import KINDS, Kind
from sglang_vl_fastpath.processor.inputs import fields
from sglang_vl_fastpath.processor.inputs.options import SentOptions
from sglang_vl_fastpath.processor.inputs.warm_up import is_warm_up
from sglang_vl_fastpath.processor.routes.parts import Part, parts_in
from sglang_vl_fastpath.processor.routes.table import RERANK, Route


@dataclass
class SentBody:
    """A body that has media."""

    route: Route
    body: Mapping[str, Any]
    parts: Sequence[Part]  # with those of a conversation's stored turns
    _documents: Iterator[int] = field(default_factory=count)

    @classmethod
    def of(cls, route: Route, body: Mapping[str, Any], parts: Sequence[Part]) -> Self:
        """Keeps only what is still needed, since this lives as long as the answer streams."""
        needed = (*fields.OPTION_FIELDS, *fields.TENANT_FIELDS, *RERANK.takes)
        kept = {name: body[name] for name in needed if name in body}
        # The items in a field such as `image_data` reach the request as they are.
        return cls(route, kept, [part for part in parts if not part.place.endswith("_data")])

    def parts_for(self, request: object) -> list[Part]:
        """Returns the parts that this request should have."""
        if self.route is not RERANK:
            return list(self.parts)
        documents = self.body["documents"]
        if isinstance(getattr(request, "text", None), str):  # a reranker that generates asks for each in turn
            documents = [documents[next(self._documents) % len(documents)]]
        query = list(parts_in(self.body["query"], "query"))
        return [part for document in documents for part in (*query, *parts_in(document, "documents"))]


def why_incomplete(sent: SentBody, parts: Sequence[Part], request: object) -> str | None:
    """Returns the text of a 400 if the route or the chat template has lost a part, or None."""
    advice = "Send each image or video in a user's message, as a URL or a data URL."
    if sent.route is RERANK:
        advice = (
            "/v1/rerank takes media on a Qwen3-VL-Reranker that runs without --is-embedding. "
            "With that flag, send it to /v1/embeddings."
        )
    for kind, number in Counter(part.kind for part in parts if not is_warm_up(part.url)).items():
        passed = len(_items(getattr(request, f"{kind}_data", None)))
        if passed < number:
            loss = f"The request has {number} {kind}(s), and this route would pass {passed} to the model."
            return f"{loss} {advice}"
    return None


def add_salt(body: Mapping[str, Any], request: object) -> None:
    _add_lost_fields(body, request, fields.TENANT_FIELDS, str, "On this route, {name} must be a string.")


def add_shared_options(body: Mapping[str, Any], request: object) -> None:
    _add_lost_fields(body, request, fields.OPTION_FIELDS, dict, "{name} must be an object.")


def _add_lost_fields(
    body: Mapping[str, Any], request: object, names: Sequence[str], value_type: type, refusal: str
) -> None:
    """Gives the request those of these fields that the body has and the route has not passed on."""
    for name in names:
        if body.get(name) and not getattr(request, name, None):
            if not isinstance(body[name], value_type):
                raise ValueError(refusal.format(name=name))
            setattr(request, name, body[name])


def add_own_options(parts: Sequence[Part], request: object) -> None:
    """Puts the parts' options into the request's config fields, as lists with one value for each item."""
    for kind in KINDS:
        own = _options_by_item(_items(getattr(request, f"{kind}_data", None)), kind, parts)
        if not any(own):
            continue
        shared = fields.shared_options(request, kind)
        merged = [fields.options_at(shared, index, len(own)) | options for index, options in enumerate(own)]
        lists = {
            name: fields.as_listed(name, [options.get(name) for options in merged])
            for name in set().union(*own)
        }
        config_field = fields.CONFIG_FIELDS[kind]
        setattr(request, config_field, {**(getattr(request, config_field, None) or {}), **lists})


def _options_by_item(items: Sequence[object], kind: Kind, parts: Sequence[Part]) -> list[SentOptions]:
    """Returns the options that each item has lost. Items are found by URL, since a template may move them."""
    of_the_kind = [part for part in parts if part.kind == kind]
    if not any(part.options for part in of_the_kind):
        return []
    options_by_url = defaultdict(list)
    for part in of_the_kind:
        options_by_url[str(part.url)].append(part.options)
    # A route may repeat all items, once for each row that it makes.
    remaining = {url: cycle(options) for url, options in options_by_url.items()}
    found = []
    for item in items:
        options = next(remaining.get(str(fields.url_of(item)), iter(())), {})
        kept = fields.pick_options(fields.own_fields(item), kind)
        found.append({name: value for name, value in options.items() if name not in kept})
    return found


def _items(media: object) -> list[object]:
    """Returns the items of a request, or of all rows of a batch."""
    return [item for row in fields.items_in(media) for item in fields.items_in(row)]
