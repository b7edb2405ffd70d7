"""What SGLang's HTTP routes lose of a request's body: a part's own options, and sometimes a whole part."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from sglang_vl_fastpath.common.media import KINDS
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs.fields import (
    CONFIG_FIELDS,
    options_at,
    pick_options,
    shared_options,
    url_of,
)
from sglang_vl_fastpath.processor.inputs.options import SentOptions, without_empty_limits
from sglang_vl_fastpath.processor.inputs.warm_up import is_warm_up

_KEPT_BY_STOCK = ("fps", "max_frames")  # inside `image_url` or `video_url`
# The types of a part in OpenAI's two interfaces and in Anthropic's
_KINDS = {
    **dict.fromkeys(("image_url", "input_image", "image"), "image"),
    **dict.fromkeys(("video_url", "input_video", "video"), "video"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    **dict.fromkeys(("audio_url", "input_audio"), "audio"),
}


class _ContentPart(NamedTuple):
    kind: Any
    fields: dict[str, Any]

    @property
    def inside(self) -> Any:
        source = self.fields.get("source")
        if isinstance(source, dict):  # Anthropic's, as SGLang turns it into a URL
            return (
                source.get("url")
                or f"data:{source.get('media_type', 'image/png')};base64,{source.get('data')}"
            )
        return self.fields.get(f"{self.kind}_url")

    @property
    def options(self) -> SentOptions:
        inside = pick_options(self.inside, self.kind)
        return pick_options(self.fields, self.kind) | {
            key: inside[key] for key in inside.keys() - _KEPT_BY_STOCK
        }


def _parts(messages: object, depth: int = 3) -> Iterator[_ContentPart]:
    """Those with media, in a tool's output too."""
    for one in messages if isinstance(messages, list) and depth else ():
        if isinstance(one, dict) and str(one.get("type")) in _KINDS:
            yield _ContentPart(_KINDS[one["type"]], one)
        elif isinstance(one, dict):
            yield from _parts(one.get("content") or one.get("output"), depth - 1)


def _is_ours(server: Any) -> bool:
    """Whether the model has our processor."""
    return bool(getattr(getattr(server.tokenizer_manager, "mm_processor", None), "fastpath", None))


async def parse(site: Site, self: Any) -> object:
    """Runs before SGLang validates a body, on every route."""
    body = await site.original(self)
    if not isinstance(body, dict) or not _is_ours(self.app.state.openai_serving_chat):
        return body
    messages = body.get("messages") or body.get("input")
    for part in _parts(messages):
        for fields in (part.fields, part.fields.get("image_url")):
            if (
                isinstance(fields, dict)
                and fields.get("detail") == "original"
                and _acts(site, "request_options")
            ):
                fields["detail"] = "high"  # SGLang refuses OpenAI's newest value
        data = part.fields.get("file_data")
        if (
            part.fields["type"] == "input_file"
            and str(data)[:11] == "data:image/"
            and _acts(site, "dropped_media")
        ):
            part.fields.update(type="input_image", image_url=part.fields.pop("file_data"))
    if "input" in body and site.patch.sibling("request_options"):
        _hand_down_the_options(body)
    if "ollama" in getattr(self.scope.get("endpoint"), "__name__", ""):
        turns = messages if isinstance(messages, list) else [body]
        if any(isinstance(one, dict) and one.get("images") for one in turns) and _acts(site, "dropped_media"):
            refusal = "SGLang's Ollama routes leave images out. Send them to /v1/chat/completions."
            raise upstream.load(upstream.Http).HTTPException(400, refusal)
    return body


def _hand_down_the_options(body: dict[str, Any]) -> None:
    """The responses route drops a request's own, and keeps those of its parts."""
    for kind in KINDS:
        shared = shared_options(SimpleNamespace(**body), kind)
        if not shared:
            continue
        parts = [one for one in _parts(body["input"]) if one.kind == kind]
        for index, part in enumerate(parts):
            part.fields.update(options_at(shared, index, len(parts)) | pick_options(part.fields, kind))


def _acts(site: Site, name: str) -> bool:
    if fix := site.patch.sibling(name):
        fix.count_fast()
    return fix is not None


def chat(
    site: Site, self: upstream.Chat, request: object, raw_request: object = None, *args: object
) -> object:
    """A part's options go into the request's fields, as lists. Anthropic's route comes through here too."""
    converted, _ = result = site.original(self, request, raw_request, *args)
    body = getattr(raw_request, "_json", None)  # which FastAPI has parsed
    if not isinstance(body, dict) or not _is_ours(self):
        return result
    parts = list(_parts(body.get("messages")))
    _check_nothing_is_dropped(site.patch, parts, converted)
    for kind, field in CONFIG_FIELDS.items() if site.patch.sibling("request_options") else ():
        own = _options_of(getattr(converted, f"{kind}_data") or [], kind, parts)
        if any(own):
            each = [
                options_at(shared_options(converted, kind), index, len(own)) | one
                for index, one in enumerate(own)
            ]
            lists = {key: [one.get(key) for one in each] for key in set().union(*each)}
            setattr(converted, field, {**(getattr(converted, field) or {}), **lists})
    return result


async def responses(
    site: Site, self: upstream.Responses, request: Any, *args: object, **kwargs: object
) -> object:
    """This route's request has no field for options, so each item carries its own."""
    *_, processed = result = await site.original(self, request, *args, **kwargs)
    if not _is_ours(self):
        return result
    parts = list(_parts(self._response_input_history(request)))
    _check_nothing_is_dropped(site.patch, parts, processed)
    for kind in KINDS if site.patch.sibling("request_options") else ():
        items = getattr(processed, f"{kind}_data") or []
        for index, options in enumerate(_options_of(items, kind, parts)):
            if options:
                items[index] = _with_options(items[index], options)
    return result


def _with_options(item: Any, options: SentOptions) -> object:
    item = item if is_dataclass(item) else upstream.load(upstream.Requests).VideoData(item)
    return replace(item, preprocess_kwargs=without_empty_limits(options) | (item.preprocess_kwargs or {}))


def _options_of(items: Sequence[object], kind: str, parts: Sequence[_ContentPart]) -> list[SentOptions]:
    """For each item. A template may move a message."""
    own = [part for part in parts if part.kind == kind]
    if not any(part.options for part in own):
        return [{}] * len(items)
    waiting: dict[str, deque[SentOptions]] = defaultdict(deque)
    for part in own:
        waiting[str(url_of(part.inside))].append(part.options)
    return [some.popleft() if (some := waiting[str(url_of(item))]) else {} for item in items]


def _check_nothing_is_dropped(patch: AppliedPatch, parts: Sequence[_ContentPart], passed_on: object) -> None:
    for kind, count in Counter(part.kind for part in parts if not is_warm_up(url_of(part.inside))).items():
        passed = len(getattr(passed_on, f"{kind}_data", None) or ())
        if passed < count and (fix := patch.sibling("dropped_media")):
            fix.count_fast()
            raise ValueError(
                f"The request has {count} {kind}(s), and this route would pass {passed} to the model. "
                "Send each image or video in a user's message, as a URL or a data URL."
            )
