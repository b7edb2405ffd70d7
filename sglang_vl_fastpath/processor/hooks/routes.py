"""The two wrappers that every route passes: where a body is parsed, and where a request is handed on.

The first finds the media that a client has sent. The second sees to it that the model gets that media, with
its options and its salt, and that the reply has the media details if the client asks. A third wrapper moves
those details into the replies of OpenAI's routes.
"""

from collections.abc import AsyncIterator
from typing import Any

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.hooks import engine, upstream
from sglang_vl_fastpath.processor.output import details
from sglang_vl_fastpath.processor.routes import body as bodies
from sglang_vl_fastpath.processor.routes import carry, replies
from sglang_vl_fastpath.processor.routes.parts import Part, find_parts, parts_in
from sglang_vl_fastpath.processor.routes.table import RESPONSES, Route, route_at

# The keys in a connection's scope
_SENT = "fastpath_sent_body"  # None for a body without media
_DETAILS = "fastpath_media_details"  # for a body that asks: a list that gets the details of each row
_NO_DETAILS = (
    "The reply of {path} has no place for return_media_details. "
    "Ask /v1/chat/completions, /v1/embeddings, /generate or /encode."
)


async def parse_body(site: Site, self: Any) -> object:
    """Returns the parsed body, which SGLang validates next."""
    body = await site.original(self)
    path = getattr(self.scope.get("route"), "path", "")
    route = route_at(path, body) if isinstance(body, dict) else None
    if route and _SENT not in self.scope and _has_our_processor(self.app):
        self.scope[_SENT] = _prepare_body(site, self.app, path, route, body)
        if details.is_asked_for(body.get("mm_processor_kwargs")):
            if route.details_in == "meta_info" or (route.details_in and site.patch.sibling("reply_details")):
                self.scope[_DETAILS] = []
            elif self.scope[_SENT]:
                raise upstream.load(upstream.Http).HTTPException(400, _NO_DETAILS.format(path=path))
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
        parts = [*(bodies.with_shared_options(body, part) for part in _stored_parts(app, body)), *parts]
    return carry.SentBody.of(route, body, parts) if parts else None


def _has_our_processor(app: Any) -> bool:
    manager = app.state.openai_serving_chat.tokenizer_manager
    return bool(getattr(getattr(manager, "mm_processor", None), "fastpath", None))


def _stored_parts(app: Any, body: bodies.Body) -> list[Part]:
    """Returns the media of the earlier turns that `previous_response_id` names."""
    store = getattr(getattr(app.state, "openai_serving_responses", None), "msg_store", {})
    return list(parts_in(store.get(str(body.get("previous_response_id"))), "input"))


def generate_request(
    site: Site,
    self: upstream.Generating,
    obj: upstream.Request,
    request: object = None,
    *args: object,
    **kwargs: object,
) -> object:
    """Returns SGLang's stream of outputs.

    It is no generator itself, so that it adds nothing to each token.
    """
    scope = getattr(request, "scope", {})
    try:
        if sent := scope.get(_SENT):
            _complete_request(site, sent, obj)
        elif options := engine.options_of_the_call.get():
            carry.add_shared_options({"mm_processor_kwargs": options}, obj)
    except ValueError as error:
        return _raising(error)

    is_asked_for = _DETAILS in scope or details.is_asked_for(getattr(obj, "mm_processor_kwargs", None))
    request_logs = self.request_logger.targets if self.request_logger.log_requests else ()
    report = details.Report(is_asked_for, request_logs)
    if is_asked_for or request_logs:
        setattr(obj, details.REPORT, report)
    outputs = site.original(self, obj, request, *args, **kwargs)
    return replies.with_meta_info(outputs, obj, report, scope.get(_DETAILS, [])) if is_asked_for else outputs


async def handle_request(site: Site, self: object, request: object, raw_request: object) -> object:
    """Returns the reply of one of OpenAI's routes."""
    reply = await site.original(self, request, raw_request)
    found = getattr(raw_request, "scope", {}).get(_DETAILS)
    return reply if found is None else replies.with_sglext(reply, found)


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
