"""Turns a request's images or videos into what is wanted of each."""

from collections.abc import Sequence

from sglang_vl_fastpath.processor import limits, upstream
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.limits import Limits
from sglang_vl_fastpath.processor.reading import FrameList
from sglang_vl_fastpath.processor.video import frame_lists


def wanted_of(
    job: Job, kind: str, items: list[object], request: upstream.Request | None, takes_dicts: bool
) -> list[Wanted]:
    """`takes_dicts` says whether stock would look for a URL in one."""
    is_on = "request_options" in job.switches
    sent = limits.sent_for(request, job.rules[kind].form, items) if is_on else [{}] * len(items)
    return [_one(job, kind, *item, takes_dicts) for item in zip(range(len(items)), items, sent)]


def _one(
    job: Job, kind: str, place: int, given: object, options: limits.Options, takes_dicts: bool
) -> Wanted:
    url = limits.url_of(given) if takes_dicts or options or not isinstance(given, dict) else given
    if kind == "video" and "frame_lists" in job.switches:
        url = frame_lists.of_a_sequence(url) or url
    stocks = job.family.known_to_stock(url).intersection(limits.own_options(given)) if options else ()
    if not options.keys() - stocks:
        return Wanted(kind, place, given, url, Limits())
    return Wanted(kind, place, given, url, limits.typed(options, kind), frozenset({"request_options"}))


def are_covered(job: Job, videos: Sequence[Wanted]) -> bool:
    """Whether the path can give each video stock's result, or has the fix for it."""
    lists = [one for one in videos if isinstance(one.url, FrameList)]
    if any(frame_lists.names_a_file(one.url) for one in lists):
        return False
    if not lists or "frame_lists" in job.switches:
        if lists and len(videos) > 1 and not frame_lists.are_alike([one.url for one in videos]):
            job.switches.count(["frame_lists"])  # transformers reads all videos in the way of the first
        return True
    return all(frame_lists.suits_stock(job, one) for one in lists) and frame_lists.are_alike(
        [one.url for one in videos]
    )
