"""One request in the HTTP process: our own path where that covers it, and otherwise SGLang's."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sglang_vl_fastpath.processor import (
    disconnects,
    figures,
    grid_limit,
    identity,
    image_files,
    items,
    new_options,
    pages,
    pipeline,
    prompt,
    short_way,
)
from sglang_vl_fastpath.processor.cache.sources import key_of
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.checks import diagnosis, results
from sglang_vl_fastpath.processor.family import KINDS
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.packing import Packing
from sglang_vl_fastpath.processor.reading import Reader
from sglang_vl_fastpath.processor.setup import Setup
from sglang_vl_fastpath.processor.upstream import Output
from sglang_vl_fastpath.processor.wanting import are_covered, wanted_of

_T = TypeVar("_T")
_SHORT_TEXT = 2000  # characters, which take about as long to tokenise as a hop to a thread
_CHARACTERS_A_TOKEN, _CHARACTERS_A_FRAME = 4, 30


async def serve(call: Call, setup: Setup, stock: Callable[[], Awaitable[Output]]) -> Output:
    call.switches.count(["checks"])
    with diagnosis.naming_the_cause(call):
        results.check_request(call)
        return await _by_our_path(call, setup, setup.job_for(call), stock) or await _by_sglang(call, stock)


async def _by_sglang(call: Call, stock: Callable[[], Awaitable[Output]]) -> Output:
    if call.switches.runs("grid_limit"):
        grid_limit.check_own_grids(call.preprocessed)
    output = await stock()
    try:
        results.check(call, output)
    except BaseException:
        items.discard(call.owner, output)
        raise
    return output


async def _by_our_path(
    call: Call, setup: Setup, job: Job, stock: Callable[[], Awaitable[Output]]
) -> Output | None:
    """None, before anything is read, for a request that is left to SGLang."""
    if call.preprocessed or call.has_audio or not call.has_a_prompt or not any(call.media.values()):
        call.leave("the media is preprocessed, or is neither images nor videos")
        return None
    if option := new_options.of_a_request(call):
        call.leave(f"the request sets {option}, an option of SGLang's that we do not know")
        return None
    wanted = [
        one
        for kind in KINDS
        for one in wanted_of(job, kind, call.media[kind], call.request, call.takes_dicts(kind))
    ]
    if not are_covered(job, wanted[len(call.media["image"]) :]):
        call.leave("a video is a list in a form that only SGLang reads")
        return None
    context = setup.context_for(call)
    length = len(call.prompt) * (1 if isinstance(call.prompt, str) else _CHARACTERS_A_TOKEN)
    parsed = await _text_work(job, length, prompt.parse, context, call.prompt)
    if parsed is None:
        call.leave("the prompt does not have one placeholder for each image and video")
        return None
    if await short_way.is_for_sglangs_cache(call, job, wanted, parsed):
        for name in ("chat_prefix", "embedding_cache"):
            job.switches.step_aside(
                name, "--mm-preprocess-cache-size-mb gives requests without a video to SGLang"
            )
        try:
            return await _by_sglang(call, stock)
        except ValueError as error:  # SGLang's cache keeps one image for each file
            if not isinstance(error.__context__, image_files.SeveralPages):
                raise
    if await _text_work(job, length, prompt.has_bare_pads, context, parsed):
        # An item's positions then depend on what follows it, so no other prompt may share its identity.
        job = replace(job, tenant=key_of("prompt", job.tenant, call.prompt))
    work = _prepare(call, job, wanted, context, parsed, length)
    if call.media["video"] and job.switches.runs("media"):
        work = disconnects.while_connected(call.request, work)
    output = await work
    results.check(call, output)
    return items.send(call.owner, output, call.is_short_way)


async def _prepare(
    call: Call, job: Job, wanted: list[Wanted], context: prompt.Context, parsed: prompt.Prompt, length: int
) -> Output:
    sources = await pipeline.read(
        job, wanted, short_way.reader(call) if call.is_short_way else Reader(job).read
    )
    wanted, sources, counts = await pages.split(job, wanted, sources)
    if sum(counts) > len(counts):
        parsed = await _text_work(job, length, prompt.with_pages, context, parsed, counts)
        context = context._replace(counts={**context.counts, "image": sum(counts)})
    short = _text_work(job, length, prompt.short_ids, context, parsed)  # meanwhile
    order = prompt.order_of(context, parsed)
    prepared = await pipeline.prepare(job, wanted, sources, _packing(call, job, order))
    parts = [prepared.parts[place] for place in order]
    stamps = _CHARACTERS_A_FRAME * sum(len(part.seconds) for part in parts) * job.family.states_times
    size = stamps + length * ((unfilled := await short) is None)
    ids, spans, fixes = await _text_work(job, size, prompt.filled, context, parsed, unfilled, parts)
    job.switches.count(fixes)
    figures.note_savings(call.request, prepared.savings)
    spans_of = dict(zip(order, spans))
    placed = [
        (entry, [span for place in places for span in spans_of[place]]) for places, entry in prepared.items
    ]
    output = items.assemble(call.owner, job, ids, placed)
    if prepared.media_returns and "embedding_cache" in job.switches:
        items.mark_for_keeping(output, [entry for entry, _ in placed], job.tenant)
    return output


def _packing(call: Call, job: Job, order: list[int]) -> Packing:
    has_videos = bool(call.media["video"])
    if not job.switches.runs("chat_prefix"):
        group, identify = (
            partial(items.as_stock_groups, job.family),
            partial(identity.as_in_stock, call.owner),
        )
        return Packing(group, identify, identity.is_wrong_in_a_scheduler, has_videos)
    identify = partial(identity.of_the_item_alone, call.owner, job.tenant)
    return Packing(lambda parts: [(place,) for place in order], identify, lambda entry: True, has_videos)


def _text_work(job: Job, length: int, function: Callable[..., _T], *args: object) -> asyncio.Future[_T]:
    """Starts it at once. A short text must not queue behind others' media."""
    if length > _SHORT_TEXT:
        return asyncio.wrap_future(job.workers.loaders.submit(function, *args))
    done: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
    done.set_result(function(*args))
    return done
