"""Lets the HTTP process know whether all its schedulers can read pixels as bytes."""

from sglang_vl_fastpath.common.item_marks import TAKES_BYTES
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream


def say_ready(site: Site, self: object) -> dict[str, object]:
    """Returns a scheduler's message to its launcher, with whether it can read bytes."""
    return site.original(self) | {TAKES_BYTES: site.patch.sibling("embedding") is not None}


def hear_ready(site: Site, *args: object, **kwargs: object) -> list[dict[str, object]]:
    """Notes in the launcher whether all schedulers can read bytes, and returns their messages.

    A data-parallel controller does not pass that on, so its schedulers count as ours.
    """
    infos = site.original(*args, **kwargs)
    controller = load(upstream.Launching).SCHEDULER_PIDS_ARG
    children.notes()[TAKES_BYTES] = all(info.get(TAKES_BYTES) or controller in info for info in infos)
    return infos
