"""Lets the HTTP process know whether all its schedulers can read pixels as bytes, and take early requests."""

from sglang_vl_fastpath.common.item_marks import TAKES_BYTES, TERMS, EarlyPrefillTerms
from sglang_vl_fastpath.patcher import children
from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import early_prefill, upstream


def say_ready(site: Site, self: upstream.Prefilling) -> dict[str, object]:
    """Returns a scheduler's message to its launcher, with what it can be sent."""
    takes_bytes = site.patch.sibling("byte_pixels") is not None
    terms = early_prefill.terms(site.patch.sibling("early_prefill"), self)
    return site.original(self) | {TAKES_BYTES: takes_bytes, TERMS: list(terms)}


def hear_ready(site: Site, *args: object, **kwargs: object) -> list[dict[str, object]]:
    """Notes in the launcher what all schedulers can be sent, and returns their messages.

    A data-parallel controller does not pass that on. Its schedulers count as ours, and get no early request.
    """
    infos = site.original(*args, **kwargs)
    controller = load(upstream.Launching).SCHEDULER_PIDS_ARG
    children.notes()[TAKES_BYTES] = all(info.get(TAKES_BYTES) or controller in info for info in infos)
    if all(TERMS in info for info in infos):
        all_terms = [EarlyPrefillTerms(*info[TERMS]) for info in infos]
        children.notes()[TERMS] = next((terms for terms in all_terms if terms.why_not), all_terms[0])
    return infos
