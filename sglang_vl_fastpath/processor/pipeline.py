"""The path of a request's media, from top to bottom. An encoder server takes it too."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sglang_vl_fastpath.processor import figures, grid_limit, making, packing
from sglang_vl_fastpath.processor.backgrounds import is_warm_up
from sglang_vl_fastpath.processor.cache import lifetime
from sglang_vl_fastpath.processor.cache.entries import Entry, Part
from sglang_vl_fastpath.processor.cache.sources import Source, key_of
from sglang_vl_fastpath.processor.cache.visit import Visit
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.making import Task
from sglang_vl_fastpath.processor.packing import Packing
from sglang_vl_fastpath.processor.reading import options_of


class Prepared(NamedTuple):
    parts: list[Part]  # one for each that was wanted
    items: list[tuple[tuple[int, ...], Entry]]  # each with the places of its parts
    savings: figures.Savings
    media_returns: bool  # whether this request, or one shortly before it, had a known item


async def read(job: Job, wanted: Sequence[Wanted], reader: Callable[[Wanted], Source]) -> list[Source]:
    return await asyncio.gather(*(job.workers.load(reader, one) for one in wanted))


async def prepare(job: Job, wanted: Sequence[Wanted], sources: Sequence[Source], how: Packing) -> Prepared:
    keys = _keys(job, wanted, sources)
    visit = Visit(job.cache) if job.cache and any(source.digest for source in sources) else None
    with contextlib.ExitStack() as stack:
        stack.callback(job.cancel)  # whatever is still running then serves nobody
        found = await _look_up(job, visit, keys, sources, stack)
        new = {key: (one, source) for key, one, source in zip(keys, wanted, sources) if key not in found}
        tasks = await asyncio.gather(*(making.open_and_plan(job, key, *item) for key, item in new.items()))
        _admit(job, keys, found, tasks)
        found |= await making.make(job, tasks)
        parts = [found[key].part(key) for key in keys]
        items = await packing.pack(job, visit, parts, found, tasks, how)
        savings = _count(job, visit, wanted, parts, tasks)
        return Prepared(parts, items, savings, bool(job.cache and job.cache.media_returns))


def _keys(job: Job, wanted: Sequence[Wanted], sources: Sequence[Source]) -> list[str]:
    """Each covers the item's bytes, all that shapes its result, and all that keeps clients apart."""
    scopes = {
        kind: key_of(
            kind,
            job.tenant,
            sorted(job.switches.fixes),
            "byte_pixels" in job.switches,
            job.rules[kind].form.settings,
            job.rules[kind].config,
            job.placement.devices[kind] if job.cache else None,
            job.identity_scheme,
        )
        for kind in {one.kind for one in wanted}
    }
    return [
        key_of(source.digest, scopes[one.kind], one.limits, options_of(one.given), one.page)
        for one, source in zip(wanted, sources)
    ]


async def _look_up(
    job: Job, visit: Visit | None, keys: Sequence[str], sources: Sequence[Source], stack: contextlib.ExitStack
) -> dict[str, Entry]:
    if visit is None:
        if job.cache:
            job.switches.step_aside("media_cache", "the media is decoded already, or its owner is not known")
        return {}
    job.switches.patches["media_cache"].tried()
    stack.callback(lifetime.report, visit.cache)
    stack.callback(visit.close)
    return await visit.look_up(keys)


def _admit(job: Job, keys: Sequence[str], found: Mapping[str, Entry], tasks: Sequence[Task]) -> None:
    """Refuses from the plans alone. An item counts each time that it is named, although it is made once."""
    plans = {task.key: task.plan for task in tasks}
    if job.switches.runs("grid_limit"):
        grid_limit.check_total(sum(plans[k].patches if k in plans else found[k].part(k).rows for k in keys))
    enlarged = [
        plan
        for plan in plans.values()
        if plan.form.kind == "image" and plan.first and math.prod(plan.first.size) > math.prod(plan.sides)
    ]
    tokens = sum(math.prod(plan.size) // plan.form.factor**2 for plan in enlarged)
    if tokens > job.context_length:
        raise ValueError(
            f"The images would be enlarged to {tokens} tokens, as by min_pixels. "
            f"The context holds {job.context_length}."
        )


def _count(
    job: Job, visit: Visit | None, wanted: Sequence[Wanted], parts: Sequence[Part], tasks: Sequence[Task]
) -> figures.Savings:
    """A fix counts for each item that it shaped, whether that was made now or found."""
    for one, part in zip(wanted, parts):
        fixes = one.fixes | part.fixes
        if fixes and not is_warm_up(one.url):
            job.switches.count(fixes)
    made, passing = (
        {task.key for task in tasks},
        {task.key for task in tasks if task.is_tiny or not task.source.digest},
    )
    savings: dict[str, float] = defaultdict(float)
    for part in parts:
        if part.key not in made:
            savings[part.kind] += part.cost
    if visit:
        visit.count(sum(part.key not in passing for part in parts) - len(made - passing), made - passing)
    return savings
