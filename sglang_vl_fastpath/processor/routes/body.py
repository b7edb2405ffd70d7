"""Prepares a request's body before SGLang validates it, and refuses media in a place that its
route ignores.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sglang_vl_fastpath.common.media import KINDS
from sglang_vl_fastpath.processor.inputs.fields import (
    OPTION_FIELDS,
    TENANT_FIELDS,
    is_listed,
    options_at,
    shared_options,
    url_of,
)
from sglang_vl_fastpath.processor.routes.parts import KIND_BY_TYPE, Part, content_of, parts_in
from sglang_vl_fastpath.processor.routes.table import EMBEDDINGS, RESPONSES, Route

Body = dict[str, Any]

_WHERE_ELSE = "Send it in a user's message on /v1/chat/completions, or as {kind}_data on /generate or /encode"


def rewrite_media(route: Route, body: Body) -> bool:
    """Rewrites the media that SGLang would leave out into a form that it reads. Returns whether it did."""
    entries = body.get("input")
    if route is EMBEDDINGS and isinstance(entries, list):
        rewritten = [_as_embedding_input(entry) for entry in entries if isinstance(entry, dict)]
    elif route is RESPONSES:
        rewritten = [_as_input_image(part.fields) for part in parts_in(entries, "input")]
    else:
        return False
    return any(rewritten)


def _as_embedding_input(entry: dict[str, Any]) -> bool:
    """Turns a chat's part into `{"image": URL}` or `{"video": URL}`, with its options beside that."""
    sent = dict(entry)
    for kind in KINDS:
        has_its_type = KIND_BY_TYPE.get(str(sent.get("type"))) == kind
        content = sent.get(f"{kind}_url")
        if has_its_type:
            content = content_of(sent, kind) or sent.get("url")
        url = url_of(content)
        if url and isinstance(url, str) and not sent.get(kind):
            entry.pop(f"{kind}_url", None)
            entry.update(content if isinstance(content, dict) else {})
            entry[kind] = url
        if has_its_type and entry.get(kind):
            entry.pop("type", None)
    return any(entry.get(kind) != sent.get(kind) for kind in KINDS)


def _as_input_image(part: dict[str, Any]) -> bool:
    is_an_image = part["type"] == "input_file" and str(part.get("file_data"))[:11] == "data:image/"
    if is_an_image:
        part.update(type="input_image", image_url=part.pop("file_data"))
    return is_an_image


def rewrite_details(parts: Sequence[Part]) -> bool:
    """Replaces OpenAI's `detail: "original"`, which SGLang refuses, by `high`. Returns whether it did."""
    holders = [holder for part in parts for holder in (part.fields, part.content) if isinstance(holder, dict)]
    originals = [holder for holder in holders if holder.get("detail") == "original"]
    for holder in originals:
        holder["detail"] = "high"
    return bool(originals)


def move_options_to_parts(body: Body, parts: Sequence[Part]) -> None:
    """Moves a request's options into its parts.

    A stored response keeps the parts alone, so a later turn then sees their media as this one does.
    """
    for kind in KINDS:
        shared = shared_options(SimpleNamespace(**body), kind)
        of_the_kind = [part for part in parts if part.kind == kind]
        for index, part in enumerate(of_the_kind):
            part.fields.update(options_at(shared, index, len(of_the_kind)) | part.options)


def with_shared_options(body: Body, stored: Part) -> Part:
    """Returns a stored turn's part with this request's options under its own.

    Lists are for this turn alone.
    """
    if stored.kind not in KINDS:
        return stored
    shared = shared_options(SimpleNamespace(**body), stored.kind)
    for_all = {name: value for name, value in shared.items() if not is_listed(name, value)}
    return stored._replace(fields=for_all | stored.fields)


def why_refused(path: str, route: Route, body: Body, parts: Sequence[Part]) -> str | None:
    """Returns the text of a 400 for a body with media, or None if the route reads all of it."""
    for part in parts:
        if part.place not in route.takes or (part.kind == "video" and not route.takes_video):
            has_another_place = route.takes and part.place not in route.takes
            own_places = f". This route takes media in {', '.join(route.takes)}" if has_another_place else ""
            where_else = _WHERE_ELSE.format(kind=part.kind if part.kind in KINDS else "image")
            return f"{path} would leave out the {part.kind} in {part.place}. {where_else}{own_places}."
    # `carry.py` would find these too, but on some routes only once a stream has started with status 200.
    without_a_url = [part.kind for part in parts if not part.url and part.kind != "audio"]
    if without_a_url:
        unread = f"{without_a_url.count(without_a_url[0])} {without_a_url[0]}(s)"
        return f"The request has {unread} that {path} cannot read. Send each image or video as a URL."
    rows = body.get(route.rows or "")
    for row in rows if isinstance(rows, list) else ():
        for name in (*OPTION_FIELDS, *TENANT_FIELDS):
            if isinstance(row, dict) and row.get(name):
                return f"{path} would ignore {name} in {route.rows}. Send it beside {route.rows}."
    return None
