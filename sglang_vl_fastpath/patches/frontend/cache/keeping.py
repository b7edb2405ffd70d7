"""Opens a request's visit to the cache, and puts the features into its items at the end."""

import asyncio
import contextlib
import copy
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from itertools import islice
from typing import cast

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.media.cache.entries import Entry, rows_of
from sglang_vl_fastpath.media.cache.visit import Visit
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend import byte_pixels
from sglang_vl_fastpath.patches.frontend.cache.lifetime import cache_of, report
from sglang_vl_fastpath.patches.frontend.cache.plan import PLAN, Plan, Unfinished

_IDENTITY = ("hash", "identity", "pad_value", "pad_values")  # SGLang 0.5.22 has only two of them
_CHARACTERS_A_TOKEN = 4


@contextlib.contextmanager
def visit(
    patch: AppliedPatch | None, owner: upstream.Processor, request: upstream.Request, prompt: object
) -> Iterator[Plan | None]:
    if patch is None or (cache := cache_of(owner)) is None:
        yield None
        return
    scope = _scope(patch, cast(upstream.Caching, owner), request)
    length = len(prompt) if isinstance(prompt, str) else _CHARACTERS_A_TOKEN * len(cast(Sized, prompt or ()))
    plan = Plan(patch, Visit(cache, scope, length, job.current().tally), request)
    try:
        with PLAN.holding(plan):
            yield plan
    finally:
        plan.visit.close()
        report(cache)


def _scope(patch: AppliedPatch, owner: upstream.Caching, request: upstream.Request) -> object:
    # An embedding request has neither.
    tenant = [getattr(request, name, None) for name in ("cache_salt", "extra_key")]
    return [tenant, patch.setting, job.current().tables is not None, settings_of(owner)]


def settings_of(owner: upstream.Caching) -> object:
    parts = (owner._processor.image_processor, owner._processor.video_processor)
    settings = [{k: v for k, v in vars(part).items() if not k.startswith("_")} for part in parts]
    return [settings, owner.image_config, owner.video_config]


def for_transport(
    plan: Plan, mm_items: list[upstream.Item], stock: Callable[[list[upstream.Item]], object]
) -> list[upstream.Item]:
    """Only the items that stay on the card get their features now."""
    waiting = {kind: (slot.key for slot in slots) for kind, slots in plan.slots.items()}
    staying = []
    for item in mm_items:
        kind = item.modality.name.lower()
        keys = tuple(islice(waiting[kind], len(item.model_specific_data[f"{kind}_grid_thw"])))
        byte_pixels.mark(item, plan.visit.found[keys[0]].feature)
        twin, entry = copy.copy(item), None
        twin.model_specific_data = dict(item.model_specific_data)
        if not all(plan.visit.found[key].feature.is_cpu for key in keys):
            feature = rows_of(keys, plan.visit.found)
            if not plan.should_leave_the_card(keys, feature.nbytes):
                item.feature = feature
                staying.append(item)
                continue
            # On the card, as stock does: SGLang 0.5 has another hash there.
            entry = _identified(plan, twin, keys)
            entry = replace(entry, feature=entry.feature.cpu())
        plan.unfinished.append(Unfinished(item, twin, keys, entry))
    stock(staying)
    return mm_items


async def finish(plan: Plan | None) -> None:
    if plan is None:
        return
    new = []
    for unfinished in plan.unfinished:
        if entry := plan.visit.whole(unfinished.keys):
            _complete(unfinished.item, entry)
        else:
            new.append(unfinished)
    if new:  # in a thread, since hashing and writing take time in proportion to the pixels
        for entry in await asyncio.to_thread(_make, plan, new):
            plan.visit.share(entry)


def _make(plan: Plan, items: list[Unfinished]) -> list[Entry]:
    """Complete the items, and return those that other requests may have too."""
    made: dict[tuple[str, ...], Entry] = {}
    shared = []
    for item, twin, keys, from_the_card in items:
        if keys not in made:
            made[keys] = from_the_card or _identified(plan, twin, keys)
            if plan.passing.isdisjoint(keys):
                made[keys] = plan.keep(made[keys])
                shared.append(made[keys])
        _complete(item, made[keys])
    return shared


def _identified(plan: Plan, twin: upstream.Item, keys: tuple[str, ...]) -> Entry:
    twin.feature = feature = rows_of(keys, plan.visit.found)
    twin.set_pad_value()
    twin.feature = None
    parts = tuple(plan.visit.found[key].part(key) for key in keys)
    return Entry(feature, parts, {name: getattr(twin, name) for name in _IDENTITY if hasattr(twin, name)})


def _complete(item: upstream.Item, entry: Entry) -> None:
    item.feature = entry.feature
    for name, value in entry.identity.items():
        setattr(item, name, value)
