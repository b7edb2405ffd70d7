"""Joins parts into items, gives each its identity, and keeps the new ones."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sglang_vl_fastpath.processor.cache.entries import Entry, Identity, Part, joined
from sglang_vl_fastpath.processor.cache.visit import Visit
from sglang_vl_fastpath.processor.job import Job
from sglang_vl_fastpath.processor.making import Task

Keys = tuple[str, ...]


def _apart(parts: Sequence[Part]) -> list[tuple[int, ...]]:
    return [(place,) for place in range(len(parts))]


class Packing(NamedTuple):
    """What a processor wants of its items. The defaults are an encoder server's."""

    group: Callable[[Sequence[Part]], list[tuple[int, ...]]] = _apart  # the places of each item's parts
    identify: Callable[[Entry], Identity] = lambda entry: {}
    must_identify: Callable[[Entry], bool] = lambda entry: False  # since the scheduler would do it wrongly
    may_identify: bool = False  # to spare the scheduler that work


async def pack(
    job: Job,
    visit: Visit | None,
    parts: Sequence[Part],
    found: Mapping[str, Entry],
    tasks: Sequence[Task],
    how: Packing,
) -> list[tuple[tuple[int, ...], Entry]]:
    groups = {places: tuple(parts[place].key for place in places) for places in how.group(parts)}
    made, passing = {task.key for task in tasks}, {task.key for task in tasks if not task.is_worth_keeping}
    known = (_known(visit, keys, found) for keys in {*groups.values()} if made.isdisjoint(keys))
    items = {entry.keys: entry for entry in known if entry}
    new = [keys for keys in dict.fromkeys(groups.values()) if keys not in items]
    to_keep = {keys for keys in new if visit and passing.isdisjoint(keys)}
    on_the_card = [keys for keys in new if not all(found[key].feature.is_cpu for key in keys)]
    from_the_card: dict[Keys, Entry] = {}
    downloads: dict[Keys, Entry] = {}

    def finish_on_the_card() -> None:
        for keys in on_the_card:
            entry = joined(keys, found)
            entry = replace(entry, identity=how.identify(entry))  # there, since SGLang 0.5 hashes otherwise
            if visit and keys in to_keep and visit.is_worth_a_download(entry):
                downloads[keys] = replace(entry, feature=job.placement.download(entry.feature))
            elif visit and keys in to_keep:
                visit.pass_over(
                    entry, "not_kept" if entry.feature.nbytes <= visit.cache.store.budget else "no_room"
                )
            from_the_card[keys] = entry

    def finish(keys: Keys) -> Entry:
        entry = from_the_card.get(keys) or joined(keys, found)
        if entry.identity is None and (is_early or keys in to_keep or how.must_identify(entry)):
            entry = replace(entry, identity=how.identify(entry))
        if visit and keys in downloads:  # this request still sends the one on the card
            _kept(job, visit, downloads[keys])
        return _kept(job, visit, entry) if visit and keys in to_keep and entry.feature.is_cpu else entry

    if on_the_card:
        has_videos = "media" in job.switches and any(part.kind == "video" for part in parts)
        await (job.workers.off_the_loop if has_videos else job.workers.as_stock)(finish_on_the_card)
    is_early = (
        how.may_identify and bool({*new} - to_keep - {*on_the_card}) and job.switches.runs("early_hash")
    )
    if new:  # in a thread, since joining, hashing and writing take time in proportion to the pixels
        items |= zip(new, await asyncio.to_thread(lambda: list(map(finish, new))))
    for task in tasks:
        if visit and task.source.digest and not task.is_as_digested:
            visit.pass_over(found[task.key])
    private = {task.key for task in tasks if not task.is_as_digested}
    for keys in new:
        if visit and private.isdisjoint(keys):
            visit.share(items[keys])
    return [(places, items[keys]) for places, keys in groups.items()]


def _known(visit: Visit | None, keys: Keys, found: Mapping[str, Entry]) -> Entry | None:
    first = found[keys[0]]
    if first.keys == keys:
        return first if first.identity is not None else None
    return visit.whole(keys) if visit else None


def _kept(job: Job, visit: Visit, entry: Entry) -> Entry:
    try:
        return visit.keep(entry)
    except OSError as error:
        job.switches.step_aside("media_cache", f"shared memory cannot be written to ({error.strerror})")
        return entry
