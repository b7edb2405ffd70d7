"""The routes that take a prompt, and the places in a body from which each of them reads media."""

import os
from collections.abc import Container
from typing import Literal, NamedTuple


class Route(NamedTuple):
    """A place is a field such as `image_data` or `messages`, or a field of each entry, as in
    `input[].image`.
    """

    takes: tuple[str, ...] = ()  # media in any other place is refused
    takes_video: bool = True
    free_json: tuple[str, ...] = ()  # the fields whose JSON the model reads as text, whatever its keys are
    rows: str | None = None  # the field whose entries are the rows of a batch
    details_in: Literal["meta_info", "sglext"] | None = None  # where its reply can have the media details


_NATIVE = Route(("image_data", "video_data", "audio_data"), details_in="meta_info")
_DECISIONS = Route(("images",), free_json=("input",))
RESPONSES = Route(("input",))
EMBEDDINGS = Route(("input[].image", "input[].video"), rows="input", details_in="sglext")
RERANK = Route(("query", "documents"))

ROUTES = {
    "/generate": _NATIVE,
    "/encode": _NATIVE,
    "/classify": _NATIVE,
    "/v1/chat/completions": Route(("messages",), details_in="sglext"),
    "/v1/messages": Route(("messages",)),
    "/v1/responses": RESPONSES,
    "/v1/embeddings": EMBEDDINGS,
    "/v2/embed": Route(("images", "inputs"), takes_video=False, rows="inputs"),
    "/v1/rerank": RERANK,
    "/v1/decisions": _DECISIONS,
    "/v1/systemone": _DECISIONS,
    "/vertex_generate": Route(("instances[].image_data",), rows="instances", details_in="meta_info"),
    "/v1/completions": Route(),
    "/v1/score": Route(),
    "/v1/classify": Route(),
    "/api/chat": Route(),
    "/api/generate": Route(),
}
# SageMaker's route stands for the first of these whose field the body has.
SAGEMAKER = "/invocations"
_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/embeddings"}
# The variables by which an operator gives a route another path
_MOVED_BY = {
    "SGLANG_OLLAMA_CHAT_ROUTE": "/api/chat",
    "SGLANG_OLLAMA_GENERATE_ROUTE": "/api/generate",
    "AIP_PREDICT_ROUTE": "/vertex_generate",
}


def route_at(path: str, body: Container[str]) -> Route | None:
    """Returns None for a route that takes no prompt, or that only a later SGLang has."""
    if path == SAGEMAKER:
        return next((ROUTES[usual] for name, usual in _BY_FIELD.items() if name in body), None)
    moved = {os.environ.get(variable): usual for variable, usual in _MOVED_BY.items()}
    return ROUTES.get(moved.get(path, path))
