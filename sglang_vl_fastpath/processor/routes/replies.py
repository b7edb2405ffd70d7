"""Puts a request's media details into its reply: into `meta_info`, and from there into OpenAI's `sglext`."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse, Response, StreamingResponse

from sglang_vl_fastpath.processor.output.details import Entry, Report

Details = list[Entry] | None  # None if SGLang's own processor has served the row

_KEY = "media_details"
_EVENT_START = "data: {"


async def with_meta_info(
    outputs: AsyncGenerator[Any, None], request: Any, report: Report, found: list[Details]
) -> AsyncIterator[object]:
    """Yields SGLang's outputs, with the details in the last one of each answer. `found` gets each row's."""
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if not found:  # by the first output, SGLang has prepared every row
                found += _details_by_row(request, report)
            is_whole_batch = isinstance(output, list)
            samples = getattr(request, "parallel_sample_num", 1)
            for index, answer in enumerate(output) if is_whole_batch else [(output.get("index", 0), output)]:
                if not getattr(request, "stream", False) or answer["meta_info"].get("finish_reason"):
                    answer["meta_info"][_KEY] = found[min(index // samples, len(found) - 1)]
            yield output


def _details_by_row(request: Any, report: Report) -> list[Details]:
    rows = [request] if request.is_single else [request[index] for index in range(request.batch_size)]
    return [
        report.by_row.get(index, None if row.contains_mm_input() else []) for index, row in enumerate(rows)
    ]


def with_sglext(reply: object, found: list[Details]) -> object:
    """Returns a reply of OpenAI's routes with the details. An error is left as it is."""
    if isinstance(reply, StreamingResponse):
        reply.body_iterator = _in_first_chunk(reply.body_iterator, found)
        return reply
    if isinstance(reply, BaseModel) and found:
        return JSONResponse(_extended(reply.model_dump_json(by_alias=True), found))
    if isinstance(reply, Response) and reply.status_code == 200 and found:
        return JSONResponse(_extended(bytes(reply.body), found), background=reply.background)
    return reply


async def _in_first_chunk(chunks: Any, found: list[Details]) -> AsyncIterator[str | bytes]:
    is_sent = False
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            if found and not is_sent:
                text = chunk.decode() if isinstance(chunk, bytes) else chunk
                if is_sent := text.startswith(_EVENT_START):
                    event, separator, rest = text.removeprefix("data: ").partition("\n\n")
                    chunk = f"data: {json.dumps(_extended(event, found))}{separator}{rest}"
            yield chunk


def _extended(reply: str | bytes, found: list[Details]) -> dict[str, Any]:
    """Returns the reply's JSON with the details.

    As in SGLang's own fields there, a batch has a list of them.
    """
    fields = json.loads(reply)
    fields["sglext"] = {**(fields.get("sglext") or {}), _KEY: found[0] if len(found) == 1 else found}
    return fields
