"""Lays a request's items out in its prompt. Their plans suffice for that, so it can precede the decoding."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglang_vl_fastpath.processor import prompt
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.prompt import ParsedPrompt, Spans
from sglang_vl_fastpath.processor.types import ItemMetadata, MediaRequest


class Layout(NamedTuple):
    ids: np.ndarray
    spans: dict[int, Spans]  # by the item's index, in the prompt's order
    metadata: list[ItemMetadata]  # in the prompt's order
    fixes: frozenset[str]  # the fixes that have acted on the prompt


class PromptLayouter:
    """Starts to tokenise the prompt at once, so that a long one is ready when the media is."""

    def __init__(self, ctx: RequestContext, parsed: ParsedPrompt) -> None:
        self._ctx = ctx
        self._length = prompt.length_of(ctx)
        self.parsed = parsed
        self._short_ids = self._tokenize()

    async def lay_out(self, requests: Sequence[MediaRequest], metadata: Sequence[ItemMetadata]) -> Layout:
        """Returns the prompt in which each placeholder has as many tokens as its item."""
        ctx = self._ctx
        start_text_work = ctx.workers.start_text_work
        if len(requests) > sum(self.parsed.counts.values()):  # a TIFF has turned out to have several pages
            self.parsed = await start_text_work(self._length, prompt.with_pages, ctx, self.parsed, requests)
            self._short_ids = self._tokenize()

        order = prompt.item_order(ctx, self.parsed)
        in_order = [metadata[index] for index in order]
        short_ids = await self._short_ids
        length = prompt.length_to_expand(ctx, short_ids, in_order)
        expanded = await start_text_work(length, prompt.expand, ctx, self.parsed, short_ids, in_order)
        return Layout(expanded.ids, dict(zip(order, expanded.spans)), in_order, expanded.fixes)

    def _tokenize(self) -> asyncio.Future[list[int] | None]:
        return self._ctx.workers.start_text_work(self._length, prompt.tokenize, self._ctx, self.parsed)
