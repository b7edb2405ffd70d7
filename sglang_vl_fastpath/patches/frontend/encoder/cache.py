"""The media cache on an encoder server, which keeps what transformers' processor makes of each item."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import torch
from transformers import BatchFeature

from sglang_vl_fastpath.media.cache.entries import Entry, Part, rows_of
from sglang_vl_fastpath.media.cache.sources import Source, identify
from sglang_vl_fastpath.media.cache.visit import Visit
from sglang_vl_fastpath.media.tally import Tally
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend.cache.keeping import settings_of
from sglang_vl_fastpath.patches.frontend.cache.lifetime import cache_of, report
from sglang_vl_fastpath.patches.frontend.cache.loading import fetch
from sglang_vl_fastpath.patches.frontend.cache.plan import FEATURES

Make = Callable[[dict[int, object]], Awaitable[Mapping[str, Any]]]


async def serve(
    patch: AppliedPatch,
    owner: Any,
    readers: Executor,
    kind: str,
    items: list[object],
    make: Make,
    tally: Tally,
) -> Mapping[str, Any]:
    loop, cache = asyncio.get_running_loop(), cache_of(owner)
    assert cache
    sources = await asyncio.gather(*(loop.run_in_executor(readers, _read, kind, one) for one in items))
    patch.tried()
    with contextlib.closing(Visit(cache, [patch.setting, settings_of(owner)], 0, tally)) as visit:
        keys = [visit.key(source.digest, kind, _options(one)) for one, source in zip(items, sources)]
        if new := await visit.look_up(keys):
            places = [keys.index(key) for key in new]
            made = await make({place: _with_content(items[place], sources[place]) for place in places})
            entries = _entries(kind, new, made)
            visit.found |= zip(new, entries)
            known = [entry for entry, place in zip(entries, places) if sources[place].digest]
            for entry in await asyncio.to_thread(_keep, patch, visit, known):
                visit.share(entry)
        report(cache)
        return made if len(new) == len(keys) else await asyncio.to_thread(_joined, kind, keys, visit.found)


def _read(kind: str, item: object) -> Source:
    """Without a digest for a local video, and for what cannot be read: stock's loader then says why."""
    url = item.get("url") if isinstance(item, dict) else item
    with contextlib.suppress(Exception):
        content = fetch(kind, inspect.getmodule(load(upstream.ImageLoader).load_image), url)
        if isinstance(content, bytes):
            return identify(content)
    return Source(None, None)


def _options(item: object) -> dict[str, object]:
    return {name: value for name, value in item.items() if name != "url"} if isinstance(item, dict) else {}


def _with_content(item: object, source: Source) -> object:
    """So that the very bytes that were digested are decoded."""
    if source.digest is None:
        return item
    return item | {"url": source.content} if isinstance(item, dict) else source.content


def _entries(kind: str, keys: Sequence[str], made: Mapping[str, Any]) -> list[Entry]:
    """Beside the features, the result has one value of everything for each item."""
    features = made[FEATURES[kind]].split(made[f"{kind}_grid_thw"].prod(dim=1).tolist())
    rest = {name: values for name, values in made.items() if name != FEATURES[kind]}
    return [
        Entry(feature, (Part(key, len(feature), {name: values[place] for name, values in rest.items()}),))
        for place, (key, feature) in enumerate(zip(keys, features))
    ]


def _keep(patch: AppliedPatch, visit: Visit, entries: list[Entry]) -> list[Entry]:
    try:
        return list(map(visit.keep, entries))
    except OSError as error:
        patch.step_aside(f"shared memory cannot be written to ({error.strerror})")
        return entries


def _joined(kind: str, keys: Sequence[str], found: Mapping[str, Entry]) -> Mapping[str, Any]:
    parts = [found[key].part(key).data for key in keys]
    rest: dict[str, list[Any]] = {name: [part[name] for part in parts] for name in parts[0]}
    stacked = {name: torch.stack(some) if torch.is_tensor(some[0]) else some for name, some in rest.items()}
    return BatchFeature({FEATURES[kind]: rows_of(keys, found), **stacked})
