"""One request's early prefill: which start of its prompt is ready, and the request that prefills it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sglang_vl_fastpath.common.item_marks import EARLY, PREFILLED, WHOLE_ROWS
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.early import stretches
from sglang_vl_fastpath.processor.early.link import SchedulerLink
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.layout import Layout, PromptLayouter
from sglang_vl_fastpath.processor.output import finish, identity, items
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.prompt import Spans
from sglang_vl_fastpath.processor.types import ItemMetadata, MediaRequest, PlannedItem, PreparedItem
from sglang_vl_fastpath.processor.validation.positions import most_positions
from sglang_vl_fastpath.processor.video import decode, steps
from sglang_vl_fastpath.telemetry.log import logger

_PATIENCE = 1  # seconds
_SHORTEST_SPAN = 4  # with a shorter run of pad tokens, SGLang's prefix cache ties a prompt to all its items


class _Slot(NamedTuple):
    """The place of one of SGLang's items in the prompt."""

    planned: ItemMetadata
    spans: Spans


class _Filled(NamedTuple):
    """A slot with its item, or with the first stretches of its video."""

    slot: _Slot
    pieces: Sequence[PreparedItem]

    @property
    def num_steps(self) -> int:
        return sum(piece.contents[0].grid[0] for piece in self.pieces)

    @property
    def is_whole(self) -> bool:
        return self.num_steps == self.slot.planned.grid[0]

    @property
    def spans(self) -> Spans:
        by_step = steps.spans_by_step(self.slot.spans, self.slot.planned.grid[0])[: self.num_steps]
        if len(self.slot.spans) == 1:
            return [(by_step[0][0][0], by_step[-1][0][1])]
        return [span for [span] in by_step]


class EarlyPrefill:
    """The pipeline calls `begin`, and then offers what is ready. The processor calls `finish` and `cancel`.

    At most one early request is under way, so a scheduler that is the slower side gets fewer and longer ones.
    """

    def __init__(self, ctx: RequestContext, link: SchedulerLink, layouter: PromptLayouter) -> None:
        self._ctx = ctx
        self._link = link
        self._layouter = layouter
        self._is_open = False
        self._slots: list[_Slot] = []
        self._ready: dict[str, Sequence[PreparedItem]] = {}  # by an item's key
        self._sending: asyncio.Task[None] | None = None
        self._tokens_a_stretch = 0
        self._length = 0  # of the prompt's start that early requests have brought
        self._first_computed: int | None = None  # where the tokens start that the prefix cache lacked

    async def begin(
        self,
        requests: Sequence[MediaRequest],
        metadata: Sequence[ItemMetadata],
        parts: Sequence[Sequence[ItemMetadata]],
        planned: Sequence[PlannedItem],
    ) -> list[list[PlannedItem]]:
        """Returns the waves in which to prepare the `planned` items. Refuses a prompt that is too long.

        `metadata` is what the plans say of each image or video, and `parts` the same of SGLang's items.
        """
        if len(planned) < 2 and all(item.plan.kind == "image" for item in planned):
            return [list(planned)]
        reason = self._why_not(planned)
        if reason is None:
            layout = await self._layouter.lay_out(requests, metadata)
            reason = self._take_layout(layout, parts)
        if reason:
            self._ctx.switches.count_fallback("early_prefill", reason)
            return [list(planned)]

        self._is_open = True
        self._tokens_a_stretch = stretches.tokens_a_stretch(planned)
        by_key = {item.key: item for item in planned}
        in_order = dict.fromkeys(slot.planned.key for slot in self._slots)
        return stretches.waves([by_key[key] for key in in_order if key in by_key], self._tokens_a_stretch)

    def stretches_of(self, video: PlannedItem) -> list[Plan]:
        """Returns the plans by which to decode a video. Only one whose identity is known can be cut."""
        if self._is_open and video.source_key:
            return stretches.of_video(video.plan, self._tokens_a_stretch)
        return [video.plan]

    def offer_items(self, found: Mapping[str, PreparedItem]) -> None:
        """Notes the items that have their identity."""
        for key, item in found.items():
            if self._is_open and item.identity and item.keys == (key,):
                self._ready[key] = [item]
        self._send_if_idle()

    def offer_stretches(self, key: str, pieces: Sequence[PreparedItem]) -> None:
        """Notes the stretches of a video that are ready so far."""
        if self._is_open:
            self._ready[key] = list(pieces)
        self._send_if_idle()

    async def finish(self, output: upstream.Output) -> None:
        """Waits for the last early request, or its tokens would be prefilled twice. Marks the real one."""
        was_open = self._is_open
        self._close()
        if self._sending:
            await self._wait_for(self._sending)
        if self._first_computed is not None:
            self._ctx.switches.count_fast("early_prefill")
            output.mm_items[0].model_specific_data[PREFILLED] = [self._first_computed, self._length]
        elif was_open:
            self._ctx.switches.count_fallback("early_prefill")

    def cancel(self) -> None:
        self._close()
        if self._sending:
            self._sending.cancel()

    async def _wait_for(self, sending: asyncio.Task[None]) -> None:
        """Gives up an early request that is slow while others queue, or the real one would lose its turn."""
        while not sending.done():
            await asyncio.wait([sending], timeout=_PATIENCE)
            if self._link.are_others_waiting(self._ctx.request):
                sending.cancel()

    def _close(self) -> None:
        self._is_open = False
        self._ready.clear()

    def _why_not(self, planned: Sequence[PlannedItem]) -> str | None:
        if any(item.plan.processor_config.why_not_plain for item in planned):
            return "the media's size is not known before it is decoded"
        list_steps = (item for item in planned if item.plan.whole_hw)
        if not all(decode.can_be_cut(self._ctx, step.handle, step.plan) for step in list_steps):
            return "a list of frames must be prepared as a whole"
        if sum(item.plan.num_tokens for item in planned) < stretches.FEWEST_NEW_TOKENS:
            return "the new media is short"
        if self._layouter.parsed.has_bare_pads:
            return "a pad token lacks its start token"
        return self._link.why_not(self._ctx.request)

    def _take_layout(self, layout: Layout, parts: Sequence[Sequence[ItemMetadata]]) -> str | None:
        """Notes the prompt's slots and positions. Returns why they allow no early prefill, or None."""
        ctx = self._ctx
        ids = layout.ids.tolist()
        if self._link.would_cut_off(ids):
            return "the prompt is too long"
        self._link.check_length(ctx.request, ids)
        for index, spans in layout.spans.items():
            self._slots += map(_Slot, parts[index], steps.spans_by_step(spans, len(parts[index])))
        if any(last + 1 - first < _SHORTEST_SPAN for slot in self._slots for first, last in slot.spans):
            return "an image or a frame has very few tokens"
        self._ids = layout.ids
        self._positions, _ = items.positions_of(ctx, layout, [])
        return "the prompt is too long" if self._positions.max() >= most_positions(ctx) else None

    def _send_if_idle(self) -> None:
        if self._is_open and (self._sending is None or self._sending.done()):
            self._sending = asyncio.create_task(self._send_while_ready())

    async def _send_while_ready(self) -> None:
        try:
            while filled := self._next_start():
                await self._send(filled)
        except Exception as error:  # the client's own request does not depend on an early one
            logger.debug("an early request has failed", exc_info=True)
            self._ctx.switches.count_fallback("early_prefill", f"it has failed with {type(error).__name__}")
            self._close()

    def _next_start(self) -> list[_Filled] | None:
        """Returns the slots at the prompt's start that are ready, or None if they are not worth a request."""
        filled = []
        for slot in self._slots:
            pieces = self._ready.get(slot.planned.key)
            if not pieces or pieces[0].contents[0].grid[1:] != slot.planned.grid[1:]:
                break
            filled.append(_Filled(slot, pieces))
            if not filled[-1].is_whole:
                break
        else:
            return None  # the real request is about to go
        is_worth_it = filled and _end_of(filled) - self._length >= stretches.FEWEST_TOKENS
        return filled if is_worth_it and self._link.has_room_for(self._ctx.request) else None

    async def _send(self, filled: Sequence[_Filled]) -> None:
        placed = await asyncio.to_thread(lambda: [(self._item_of(one), one.spans) for one in filled])
        if not self._is_open:
            return
        length = _end_of(filled)
        cached = await self._link.prefill(self._ctx.request, partial(self._output_of, filled[-1], placed))
        page_size = self._link.terms.page_size
        if cached is None or cached < self._length - page_size:  # more would be prefilled in vain too
            self._close()
        if cached is None:
            return
        if self._first_computed is None and cached < length - page_size:
            self._first_computed = cached
        self._length = length

    def _item_of(self, filled: _Filled) -> PreparedItem:
        """Returns the slot's item. The start of a video has the identity of the whole, and so its pads."""
        if filled.pieces[0].identity:
            return filled.pieces[0]
        planned = filled.slot.planned
        item = finish.join_stretches(planned, filled.pieces)
        return replace(item, identity=identity.of_source(self._ctx, planned))

    def _output_of(self, last: _Filled, placed: Sequence[tuple[PreparedItem, Spans]]) -> upstream.Output:
        ctx = self._ctx
        length = _end_of([last])
        sglang_items = items.place_items(ctx, placed)
        sglang_items[0].model_specific_data[EARLY] = True
        if not last.is_whole:
            rows = sum(stop + 1 - start for start, stop in last.slot.spans)
            sglang_items[-1].model_specific_data[WHOLE_ROWS] = rows
        positions = self._positions[:, :length].clone()
        delta = (positions.max() + 1 - length).view(1, 1)
        return items.send(ctx, items.build_output(ctx, self._ids[:length], sglang_items, (positions, delta)))


def _end_of(filled: Sequence[_Filled]) -> int:
    """Returns the length of the prompt that ends with these slots' last token."""
    return filled[-1].spans[-1][1] + 1
