"""The two wrappers that every route passes: where a body is parsed, and where a request is handed on.

The first finds the media that a client has sent. The second sees to it that the model gets that media, with
its options and its salt. Neither touches a request without media.
"""

from collections.abc import AsyncIterator
from typing import Any

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.routes import body as bodies
from sglang_vl_fastpath.processor.routes import carry
from sglang_vl_fastpath.processor.routes.parts import Part, find_parts, parts_in
from sglang_vl_fastpath.processor.routes.table import RESPONSES, Route, route_at

_SENT = "fastpath_sent_body"  # the key in a connection's scope. Its value is None for a body without media


async def parse_body(site: Site, self: Any) -> object:
    """Returns the parsed body, which SGLang validates next."""
    body = await site.original(self)
    path = getattr(self.scope.get("route"), "path", "")
    route = route_at(path)
    if route and isinstance(body, dict) and _SENT not in self.scope and _has_our_processor(self.app):
        self.scope[_SENT] = _prepare_body(site, self.app, path, route, body)
    return body


def _prepare_body(site: Site, app: Any, path: str, route: Route, body: bodies.Body) -> carry.SentBody | None:
    dropped_media = site.patch.sibling("dropped_media")
    request_options = site.patch.sibling("request_options")
    if dropped_media and bodies.rewrite_media(route, body):
        dropped_media.count_fast()
    parts = find_parts(body, route.free_json)
    if dropped_media and parts and (refusal := bodies.why_refused(path, route, body, parts)):
        dropped_media.count_fast()
        raise upstream.load(upstream.Http).HTTPException(400, refusal)

    if request_options and bodies.rewrite_details(parts):
        request_options.count_fast()
    if route is RESPONSES:
        if request_options:
            bodies.move_options_to_parts(body, parts)
        parts = [*_stored_parts(app, body), *parts]
    return carry.SentBody(route, body, parts) if parts else None


def _has_our_processor(app: Any) -> bool:
    manager = app.state.openai_serving_chat.tokenizer_manager
    return bool(getattr(getattr(manager, "mm_processor", None), "fastpath", None))


def _stored_parts(app: Any, body: bodies.Body) -> list[Part]:
    """Returns the media of the earlier turns that `previous_response_id` names."""
    store = getattr(getattr(app.state, "openai_serving_responses", None), "msg_store", {})
    return list(parts_in(store.get(str(body.get("previous_response_id"))), "input"))


def generate_request(
    site: Site, self: object, obj: upstream.Request, request: object = None, *args: object, **kwargs: object
) -> object:
    """Returns SGLang's stream of outputs.

    It is no generator itself, so that it adds nothing to each token.
    """
    sent = getattr(request, "scope", {}).get(_SENT)
    if sent:
        try:
            _complete_request(site, sent, obj)
        except ValueError as error:
            return _raising(error)
    return site.original(self, obj, request, *args, **kwargs)


def _complete_request(site: Site, sent: carry.SentBody, obj: upstream.Request) -> None:
    parts = sent.parts_for(obj)
    dropped_media = site.patch.sibling("dropped_media")
    if dropped_media and (refusal := carry.why_incomplete(sent, parts, obj)):
        dropped_media.count_fast()
        raise ValueError(refusal)
    carry.add_salt(sent.body, obj)
    if site.patch.sibling("request_options"):
        if sent.route is not RESPONSES:  # whose parts have them already
            carry.add_shared_options(sent.body, obj)
        carry.add_own_options(parts, obj)


async def _raising(error: ValueError) -> AsyncIterator[object]:
    """Raises at the first output, where the routes expect a request's errors."""
    raise error
    yield
