"""Finds the media in a request's body.

It looks only where clients put media, so text is never taken for it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sglang_vl_fastpath.processor.inputs.fields import items_in, pick_options, url_of
from sglang_vl_fastpath.processor.inputs.options import SentOptions

# The types of a message's part, in OpenAI's two interfaces and in Anthropic's
KIND_BY_TYPE = {
    **dict.fromkeys(("image_url", "input_image", "image"), "image"),
    **dict.fromkeys(("video_url", "input_video", "video"), "video"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    **dict.fromkeys(("audio_url", "input_audio"), "audio"),
}
# The fields that hold media themselves, in a body or in a message
_KIND_BY_FIELD = {
    **dict.fromkeys(("image", "images", "image_url", "image_data"), "image"),
    **dict.fromkeys(("video", "videos", "video_url", "video_data"), "video"),
    "audio_data": "audio",
}
# The fields whose entries are messages, parts or rows
_LISTS = ("messages", "system", "input", "inputs", "query", "documents", "items", "prompt", "instances")
_MOST_DEPTH = 3  # a message, a tool's result in it, and that result's parts


class Part(NamedTuple):
    """One image, video or other file in a body."""

    place: str  # as `table.Route` names it
    kind: Any
    content: Any  # its URL, or a dict with the URL and options
    fields: dict[str, Any]  # the dict in which it stands, which may have options too

    @property
    def url(self) -> object:
        return url_of(self.content)

    @property
    def options(self) -> SentOptions:
        return pick_options(self.fields, self.kind) | pick_options(self.content, self.kind)


def find_parts(body: Mapping[str, Any], free_json: tuple[str, ...] = ()) -> list[Part]:
    """Returns all media in the body, in the order in which it was sent."""
    parts = list(_in_media_fields(body, prefix="", fields={}))
    for name in _LISTS:
        if name in free_json or not _may_have_parts(body.get(name)):
            continue
        for entry in body[name]:
            if isinstance(entry, dict) and not _is_media_part(entry):
                parts += _in_media_fields(entry, prefix=f"{name}[].", fields=entry)
        parts += parts_in(body[name], name)
    return parts


def parts_in(entries: Any, place: str, depth: int = _MOST_DEPTH) -> Iterator[Part]:
    """Yields the media parts in a list of messages or of parts, and in a tool's output."""
    if not _may_have_parts(entries) or depth == 0:
        return
    for entry in entries:
        if isinstance(entry, list):
            yield from parts_in(entry, place, depth - 1)
        elif isinstance(entry, dict) and _is_media_part(entry):
            kind = KIND_BY_TYPE[entry["type"]]
            yield Part(place, kind, content_of(entry, kind), entry)
        elif isinstance(entry, dict):
            yield from parts_in(entry.get("content") or entry.get("output"), place, depth - 1)


def content_of(part: Mapping[str, Any], kind: str) -> Any:
    """Returns a part's URL, or its dict with the URL."""
    source = part.get("source")
    if isinstance(source, dict):  # Anthropic's form, which SGLang turns into this URL
        data = source.get("data")
        return source.get("url") or (data and f"data:{source.get('media_type', 'image/png')};base64,{data}")
    return part.get(f"{kind}_url")


def _may_have_parts(entries: object) -> bool:
    """Returns False for token ids, of which a batch may have millions."""
    return isinstance(entries, list) and bool(entries) and not isinstance(entries[0], int)


def _is_media_part(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("type")) in KIND_BY_TYPE


def _in_media_fields(holder: Mapping[str, Any], prefix: str, fields: dict[str, Any]) -> Iterator[Part]:
    for name, kind in _KIND_BY_FIELD.items():
        for item in items_in(holder.get(name)):
            if isinstance(item, str | list | dict) and item:
                yield Part(prefix + name, kind, item, fields)
