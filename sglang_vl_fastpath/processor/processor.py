"""The methods that our subclass adds to SGLang's processor, and the path of one request through them.

`process` is that path. A request goes to SGLang's own processor in these cases, and in no other:

1. The family's patch is off, or `hooks/install.py` turned it off at the start: for another processor class or
   device, in token space, on the Rust server, or after a failed trial. That holds for every request.
2. `_parse` returns a reason: the request has preprocessed media, audio or no media, an option that only a
   later SGLang knows, a list that only SGLang reads, or a prompt that `prompt.parse` leaves to it.
3. `artifacts.is_for_sglangs_cache` holds, under `--mm-preprocess-cache-size-mb`.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from sglang_vl_fastpath.common.media import KINDS
from sglang_vl_fastpath.processor import artifacts, metrics, pipeline, prompt, setup
from sglang_vl_fastpath.processor.cache import lifetime
from sglang_vl_fastpath.processor.context import IdentityScheme, ProcessorState, RequestContext
from sglang_vl_fastpath.processor.early.prefill import EarlyPrefill
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs import disconnects, loading, unknown_options
from sglang_vl_fastpath.processor.inputs.digests import key_of
from sglang_vl_fastpath.processor.inputs.fields import is_empty
from sglang_vl_fastpath.processor.inputs.requests import media_requests
from sglang_vl_fastpath.processor.layout import Layout, PromptLayouter
from sglang_vl_fastpath.processor.models.registry import family_for
from sglang_vl_fastpath.processor.output import details, items, leases
from sglang_vl_fastpath.processor.prompt import ParsedPrompt
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.types import MediaRequest
from sglang_vl_fastpath.processor.validation import diagnosis, errors, grids
from sglang_vl_fastpath.processor.validation.output import check_output, check_request
from sglang_vl_fastpath.processor.video import frames

RunStock = Callable[[], Awaitable[upstream.Output]]  # has SGLang's own processor prepare the request

if TYPE_CHECKING:
    SglangProcessor = Any  # the class that follows ours in the subclass's bases
else:
    SglangProcessor = object


class FastpathProcessor(SglangProcessor):
    """`hooks/install.py` puts this before SGLang's class. While its patch is off, each method is SGLang's."""

    fastpath: ProcessorState | None = None  # the scheduler's copy of the processor has none
    # It returns None while the patch is off.
    fastpath_switches: Callable[[], Switches | None] = staticmethod(lambda: None)
    _fastpath_setting: str | None = None

    async def process_mm_data_async(
        self,
        image_data: object,
        input_text: str | list[int],
        request_obj: upstream.Request,
        *args: object,
        **kwargs: object,
    ) -> upstream.Output:
        run_stock = functools.partial(
            super().process_mm_data_async, image_data, input_text, request_obj, *args, **kwargs
        )
        switches = self.fastpath_switches() if self.fastpath else None
        # SGLang's own cache does not know the fixes, and `apply` can change them while a processor lives.
        setting = switches.setting if switches else None
        if setting != self._fastpath_setting:
            self._fastpath_setting = setting
            self.mm_preprocess_cache.clear()
        if switches is None or self.fastpath is None:
            details.explain_absence(request_obj, "our processor is off")
            return await run_stock()
        ctx = setup.request_context(self.fastpath, self, switches, input_text, image_data, request_obj)
        with errors.naming_the_row(request_obj):
            return await process(ctx, run_stock)

    def process_and_combine_mm_data(self, *args: object, **kwargs: object) -> object:
        """Turns a StopIteration on SGLang's own path into a 400. In a future it would hang the request."""
        if self.fastpath_switches() is None:
            return super().process_and_combine_mm_data(*args, **kwargs)
        with contextlib.suppress(StopIteration):
            return super().process_and_combine_mm_data(*args, **kwargs)
        raise ValueError("The prompt has more image or video placeholders than the request has media.")

    def compute_mrope_positions(self, input_ids: Sequence[int], mm_items: list[upstream.Item]) -> object:
        """Returns the positions for a request that reached the scheduler without any.

        Stock forgets Qwen2.5-VL's timing here, and all but GLM's last image and video. It also looks for pad
        tokens in ids whose pads the scheduler has already replaced by hashes.
        """
        switches = self.fastpath_switches()
        if switches and "fallback_positions" in switches:
            ids = list(input_ids)
            for item in mm_items:
                pad_id = self.mm_tokens.get_token_id_by_modality(item.modality)
                for first, last in item.offsets or ():
                    ids[first : last + 1] = [pad_id] * (last + 1 - first)
            data = items.position_data(mm_items)
            family = family_for(self.hf_config, self._processor)
            if ids != list(input_ids) or items.TIMING in data or family.stock_forgets_grids(mm_items):
                switches.count_fast("fallback_positions")
                return family.positions(self, torch.tensor(ids, device="cpu"), [], data)
        return super().compute_mrope_positions(input_ids, mm_items)

    def shutdown(self) -> None:
        if self.fastpath:
            self.fastpath.workers.close()
            if self.fastpath.cache:
                lifetime.close(self.fastpath.cache)
            self.fastpath = None
        super().shutdown()


async def process(ctx: RequestContext, run_stock: RunStock) -> upstream.Output:
    """Returns SGLang's result for one request, from our path if that covers the request."""
    ctx.switches.count_fast("checks")
    with diagnosis.naming_the_cause(ctx):
        check_request(ctx)
        parsed = await _parse(ctx)
        if isinstance(parsed, str):
            _count_fallback(ctx, parsed)
            return await _process_in_sglang(ctx, run_stock, parsed)
        requests, parsed_prompt = parsed

        if await artifacts.is_for_sglangs_cache(ctx, requests, parsed_prompt):
            reason = "--mm-preprocess-cache-size-mb gives requests without a video to SGLang"
            ctx.switches.count_fallback("chat_prefix", reason)
            ctx.switches.count_fallback("embedding_cache", reason)
            with contextlib.suppress(errors.SeveralPages):  # SGLang's cache has one image for each file
                return await _process_in_sglang(ctx, run_stock, reason)

        work = _process_here(ctx, requests, parsed_prompt)
        if ctx.media["video"] and ctx.switches.use("media"):
            work = disconnects.while_connected(ctx.request, work)
        return items.send(ctx, await work)


async def _parse(ctx: RequestContext) -> tuple[list[MediaRequest], ParsedPrompt] | str:
    """Returns the request's items and its prompt, or the reason why SGLang's processor serves it."""
    has_audio = not is_empty(ctx.request.audio_data)
    if ctx.preprocessed or has_audio or not ctx.has_prompt or not any(ctx.media.values()):
        return "the media is preprocessed, or is neither images nor videos"
    if option := unknown_options.in_request(ctx):
        return f"the request sets {option}, an option of SGLang's that we do not know"
    requests = [request for kind in KINDS for request in media_requests(ctx, kind)]
    if not frames.are_covered(ctx, requests):
        return "a video is a list in a form that only SGLang reads"
    parsed = await ctx.workers.start_text_work(prompt.length_of(ctx), prompt.parse, ctx)
    if parsed is None:
        return "the prompt's placeholders do not match its media, or need a fix that is off"
    return requests, parsed


def _count_fallback(ctx: RequestContext, reason: str) -> None:
    ctx.switches.count_fallback("processor", reason)
    ctx.switches.count_fallback("media_cache")
    if ctx.media["video"]:
        ctx.switches.count_fallback("media")


async def _process_in_sglang(ctx: RequestContext, run_stock: RunStock, reason: str) -> upstream.Output:
    """Returns the result of SGLang's own processor, once it has passed our checks."""
    if ctx.switches.use("grid_limit"):
        grids.check_preprocessed(ctx.preprocessed)
    output = await run_stock()
    try:
        check_output(ctx, output)
        _refuse_what_sglang_ignores(ctx, reason)
    except BaseException:
        leases.discard(ctx.sglang_processor, output)
        raise
    details.explain_absence(ctx.request, f"SGLang's own processor has served it: {reason}")
    return output


def _refuse_what_sglang_ignores(ctx: RequestContext, reason: str) -> None:
    """Refuses the options and the salt that only our own path follows."""
    ignored = ["cache_salt"] if ctx.hashes_tenant else []
    if not ctx.preprocessed:  # whose options have acted where it was preprocessed
        requests = [request for kind in KINDS for request in media_requests(ctx, kind)]
        ignored += [name for request in requests for name in request.options.names]
    if ignored:
        raise ValueError(f"{ignored[0]} cannot be followed, since {reason}.")


async def _process_here(
    ctx: RequestContext, requests: list[MediaRequest], parsed: ParsedPrompt
) -> upstream.Output:
    """Returns the result of our own path: the pipeline, then the prompt, then SGLang's items."""
    ctx.switches.count_fast("chat_prefix")
    if parsed.has_bare_pads:
        # An item's positions then depend on what follows it, so no other prompt may share its identity.
        ctx = replace(ctx, tenant=key_of("prompt", ctx.tenant, ctx.prompt))

    layouter = PromptLayouter(ctx, parsed)
    link = ctx.state.link if "early_prefill" in ctx.switches else None
    early = EarlyPrefill(ctx, link, layouter) if link else None
    try:
        # 1. Prepare the media. Meanwhile a long prompt is tokenised, and the scheduler may prefill its start.
        loader = artifacts.ArtifactLoader(ctx) if ctx.is_artifact_path else loading.Loader(ctx)
        prepared = await pipeline.prepare(
            ctx, requests, loader.load, splits_pages=not parsed.is_expanded, early=early
        )

        # 2. Give each placeholder as many tokens as its item has.
        layout = await layouter.lay_out(prepared.requests, prepared.metadata)
        ctx.switches.count_fast(*layout.fixes)

        # 3. Build SGLang's result, and check it.
        output = _build_output(ctx, prepared, layout)
        check_output(ctx, output)
        if early:
            await early.finish(output)
    finally:
        if early:
            early.cancel()

    # 4. Only a request that is served has saved anything, and SGLang refuses one that is too long.
    if len(layout.ids) < ctx.state.context_length:
        metrics.count_savings(prepared.saved_seconds)
    details.record(ctx, [(prepared.requests[index], prepared.metadata[index]) for index in layout.spans])
    return output


def _build_output(ctx: RequestContext, prepared: pipeline.PreparedMedia, layout: Layout) -> upstream.Output:
    groups = list(prepared.items)
    if ctx.identity_scheme is IdentityScheme.PER_ITEM:  # the prefix cache then finds a chat's earlier turns
        groups = [(index,) for index in layout.spans]
    sglang_items = []
    for group in groups:
        spans = [span for index in group for span in layout.spans[index]]
        sglang_items += items.place_parts(ctx, prepared.items[group], spans)
    return items.build_output(ctx, layout.ids, sglang_items, items.positions_of(ctx, layout, sglang_items))
