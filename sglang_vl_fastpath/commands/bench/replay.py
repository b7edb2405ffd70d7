"""A workload from a JSONL file of chat requests, which is checked before any server boots."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sglang_vl_fastpath.commands.bench.workloads import Messages, Recorded, Workload

_ROUTE = "/chat/completions"
# The benchmark asks both sides for the same few greedy tokens.
_OURS = (
    *("messages", "stream", "stream_options", "n", "temperature", "logprobs", "top_logprobs", "rid"),
    "model",  # SGLang would take what follows a colon in another server's name for a LoRA adapter
    *("max_tokens", "max_completion_tokens", "min_tokens", "stop", "ignore_eos"),
)


def from_file(file: Path) -> Workload:
    requests: dict[str, Messages] = {}
    for number, line in enumerate(_text_of(file).split("\n"), 1):
        try:
            if line.strip():
                body = _body(json.loads(line))
                fields = {key: value for key, value in body.items() if key not in _OURS}
                requests[f"line {number}"] = Recorded(body["messages"], fields)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {number}: {_cause(error)}") from None
    if not requests:
        raise ValueError(f"{file} holds no request")
    return Workload("replay", lambda _: list(requests.values()), files=requests, is_a_sequence=True)


def _text_of(file: Path) -> str:
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{file} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8"
        ) from None


def _body(record: object) -> dict[str, Any]:
    """Of a line in OpenAI's batch format, or the line itself."""
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

    if isinstance(record, dict) and "messages" not in record and "body" in record:
        if not str(record.get("url", _ROUTE)).endswith(_ROUTE):
            raise ValueError(f"it is for {record['url']!r:.60}, and only {_ROUTE} can be replayed")
        record = record["body"]
    if not isinstance(record, dict) or not record.get("messages"):
        raise ValueError("a request must be an object with messages")
    try:
        ChatCompletionRequest.model_validate(json.loads(json.dumps(record)))  # which writes to its input
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"SGLang cannot read it ({error!r})") from None
    return record


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error.msg} at column {error.colno})"
    if isinstance(error, ValidationError):
        # A message or a part may have several forms. Its role or its type rules most of them out.
        ruled_out = {one["loc"][:-1] for one in error.errors() if one["type"] == "literal_error"}
        deepest = max(error.errors(), key=lambda one: (one["loc"][:-1] not in ruled_out, len(one["loc"])))
        place = (
            str(step)
            for step in deepest["loc"]
            if not str(step).startswith(("ChatCompletion", "list[", "function-"))
        )
        return f"{'.'.join(place)}: {deepest['msg']}"
    return str(error)
