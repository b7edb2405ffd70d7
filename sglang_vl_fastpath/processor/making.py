"""Opens, plans and makes the media that the cache does not have, each step on the thread that suits it."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from sglang_vl_fastpath.processor import images, pixels, reading, stopwatch
from sglang_vl_fastpath.processor.cache.entries import Entry, Part
from sglang_vl_fastpath.processor.cache.sources import Source
from sglang_vl_fastpath.processor.figures import PREPARE_SECONDS
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.video import clips, decoding, frame_lists, planning

_T = TypeVar("_T")
_FEWEST_PIXELS = 100 * 100  # below which a miss costs more than a later hit would save


@dataclass
class Task:
    key: str
    source: Source
    opened: Any  # a picture or a clip, until it is made
    plan: Plan
    is_as_digested: bool  # so that other requests may have it too
    cost: float = 0  # the seconds of work on it so far, without any wait for a thread

    @property
    def is_tiny(self) -> bool:
        plan = self.plan
        return (
            plan.form.kind == "image"
            and math.prod(plan.first.size if plan.first else plan.sides) < _FEWEST_PIXELS
        )

    @property
    def is_worth_keeping(self) -> bool:
        return self.is_as_digested and not self.is_tiny


async def open_and_plan(job: Job, key: str, one: Wanted, source: Source) -> Task:
    rules = job.rules[one.kind]
    limits, fixes = job.family.with_the_servers(rules, one.limits)
    if one.kind == "image":
        picture, cost = await job.workers.load(_timed, "image", _decode_an_image, job, one, source)
        plan = images.plan(rules.form, picture, limits)
        _check_the_size(one, plan)
        return Task(key, source, picture, _with(plan, fixes), bool(source.digest), cost)
    if isinstance(one.url, reading.FrameList):
        clip, cost = await frame_lists.open_list(job, one._replace(limits=limits)), 0.0
        limits = limits._replace(fps=None)  # which is the rate that the frames have, and not one to sample at
    else:
        clip, cost = await job.workers.load(_timed, "video", clips.open_file, job, one, source)
    plan = planning.plan(job.family, rules, clip.probe, limits, one.given)
    _check_the_size(one, plan)
    plan = decoding.within_the_byte_limit(job, clip, plan)
    if clip.probe.origin == "list":
        await frame_lists.fetch(job, clip, plan)
    return Task(key, source, clip, _with(plan, fixes), bool(source.digest) and clip.is_as_digested, cost)


def _check_the_size(one: Wanted, plan: Plan) -> None:
    if not plan.form["do_resize"] and any(side % plan.form.factor for side in plan.size):
        raise ValueError(
            f"This model's processor does not resize, and {one.kind} {one.place} is "
            f"{plan.size[1]}x{plan.size[0]}. Its sides must be multiples of {plan.form.factor}."
        )
    if one.limits.keeps_its_size and plan.size != plan.sides:
        given, fitting = ("x".join(map(str, sides[::-1])) for sides in (plan.sides, plan.size))
        raise ValueError(
            f"do_resize is false, and {one.kind} {one.place} is {given}. "
            f"Its sides must be multiples of {plan.form.factor} within the server's limits, as in {fitting}."
        )


def _with(plan: Plan, fixes: frozenset[str]) -> Plan:
    return replace(plan, fixes=plan.fixes | fixes) if fixes else plan


def _decode_an_image(job: Job, one: Wanted, source: Source) -> images.Picture:
    job.raise_if_cancelled()  # as when another of its items was refused
    with reading.decoding_an_image(one):
        return images.decode(job, source.content, one.page)


async def make(job: Job, tasks: Sequence[Task]) -> dict[str, Entry]:
    stills, videos = ([task for task in tasks if task.plan.form.kind == kind] for kind in ("image", "video"))
    is_ours = "media" in job.switches  # whether a video is admitted, and leaves the event loop
    room: Any = contextlib.nullcontext()
    if videos and is_ours:
        size = sum(decoding.peak_bytes(job, task.opened, task.plan) for task in videos)
        room = job.workers.admitted(size, any(task.opened.is_on_the_card for task in videos))
    async with room:
        made = await asyncio.gather(*(_video(job, task, is_ours) for task in videos))
    # Images stay where stock runs them: on our thread they would queue behind a video.
    if stills:
        made += await job.workers.as_stock(partial(of_images, job, stills))
    return {entry.keys[0]: entry for entry in made}


def of_images(job: Job, tasks: Sequence[Task]) -> list[Entry]:
    def work() -> list[pixels.Patches]:
        sized = [images.resized(task.opened.pixels, task.plan) for task in tasks]
        return pixels.of_images(job, sized, [task.plan for task in tasks])

    made, cost = _timed("image", work)
    rows = max(sum(len(one.feature) for one in made), 1)
    return [_entry(task, one, cost * len(one.feature) / rows) for task, one in zip(tasks, made)]


async def _video(job: Job, task: Task, is_ours: bool) -> Entry:
    workers, placement = job.workers, job.placement
    work = decoding.pixels_to_decode(task.opened, task.plan)

    def decode() -> object:
        job.raise_if_cancelled()
        frames, cost = _timed("video", decoding.frames_of, job, task.opened, task.plan)
        task.cost += cost
        return frames

    def finish(frames: object) -> Entry:
        job.raise_if_cancelled()
        is_as_given = task.opened.probe.origin == "given"
        return _entry(task, *_timed("video", pixels.of_a_video, job, frames, task.plan, is_as_given))

    if is_ours and placement.is_cpu("video") and not task.opened.is_on_the_card:
        return await workers.decode(lambda: finish(decode()), is_ours, work)
    on_the_card = workers.off_the_loop if is_ours else workers.as_stock
    frames = await (
        on_the_card(decode) if task.opened.is_on_the_card else workers.decode(decode, is_ours, work)
    )
    return await (workers.as_stock if placement.has_a_pool_per_call else on_the_card)(partial(finish, frames))


def _entry(task: Task, made: pixels.Patches, cost: float) -> Entry:
    plan, task.opened = task.plan, None
    part = Part(
        task.key,
        plan.form.kind,
        made.grid,
        made.table,
        plan.seconds,
        plan.step_seconds,
        plan.fixes,
        task.source.name,
        is_corrected=bool(plan.fixes or plan.first),
        cost=task.cost + cost,
    )
    return Entry(made.feature, (part,))


def _timed(kind: str, work: Callable[..., _T], *args: object) -> tuple[_T, float]:
    watch = stopwatch.start()
    try:
        result = work(*args)
    finally:
        PREPARE_SECONDS.add(seconds := stopwatch.stop(watch), kind)
    return result, seconds
