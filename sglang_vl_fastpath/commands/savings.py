"""`advise --url`: what the package has saved a running server, what is still repeated, and what to change."""

import contextlib
import math
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sglang_vl_fastpath.commands.remote import Figures, Remote, RemoteError, ranks_of
from sglang_vl_fastpath.common.cache_limits import LIFETIME, MEDIA, PROVEN_SHARE

_KINDS = ("image", "video")
_WORTH_A_CHANGE = 0.02  # of all items
_CAUSES = {
    "evicted": "had been evicted",
    "no_room": "had found no room in the budget",
    "shared_memory_full": "had found /dev/shm full",
    "expired": "had expired",
    "not_kept": "had not been kept at first sight",
}

Settings = Mapping[str, Any]


class Change(NamedTuple):
    setting: str
    why: str


def _saved(figures: Figures, ranks: int) -> Iterator[str]:
    spent, saved = (figures.by(f"{name}_seconds_total", "kind") for name in ("prepare", "saved"))
    for kind in _KINDS:
        yield f"{kind.title()}s: hits saved {saved[kind]:,.2f} s, and preparing took {spent[kind]:,.2f} s."
    hits, misses = figures.total("cache_hits_total"), figures.total("cache_misses_total")
    yield f"The media cache had {hits:,.0f} of {hits + misses:,.0f} items."
    yield f"Kept embeddings spared {figures.total('embedding_hits_total') / ranks:,.0f} tower passes."
    yield f"Long items were spared {figures.total('tower_passes_saved_total') / ranks:,.0f} tower passes."


def _repeated(figures: Figures, ranks: int) -> Iterator[str]:
    encoded, again = (figures.by(f"patches_{name}_total", "kind") for name in ("encoded", "encoded_again"))
    for kind, patches in sorted(encoded.items()):
        share = f" ({again[kind] / patches:.0%})" if again[kind] else ""
        counts = f"{again[kind] / ranks:,.0f} of its {patches / ranks:,.0f}"
        yield f"{kind.title()}s: the tower had seen {counts} image patches before{share}."
    if "media_cache" not in figures.by("patch_applied", "patch"):
        yield "The media cache is off, so media that is prepared again is not counted."
    for cause, count in _misses(figures).items():
        if count and cause in _CAUSES:
            yield f"{count:,.0f} items were prepared again that {_CAUSES[cause]}."


def _fixes(figures: Figures) -> list[str]:
    counts = sorted(figures.by("faults_total", "fix").items(), key=lambda pair: (-pair[1], pair[0]))
    return [f"{name}: {count:,.0f}" for name, count in counts if count] or ["None so far."]


def _misses(figures: Figures) -> dict[str, float]:
    return figures.by("cache_misses_by_cause_total", "cause")


def _are_many(figures: Figures, *causes: str) -> bool:
    items = figures.total("cache_hits_total") + figures.total("cache_misses_total")
    return sum(_misses(figures).get(cause, 0) for cause in causes) > _WORTH_A_CHANGE * items


def _media_cache(figures: Figures) -> Iterator[Change]:
    held, lost, budget = (figures.total(f"cache_{name}bytes") / 2**20 for name in ("", "lost_", "budget_"))
    if lost and _are_many(figures, "evicted", "no_room"):
        size = math.ceil(max(held + lost, budget * PROVEN_SHARE + lost) / PROVEN_SHARE)
        yield Change(
            f"{MEDIA}={size}",
            f"{lost:,.0f} MiB of media came again after the cache of {budget:,.0f} MiB had let it go. "
            "With this budget, that media fits beside what the cache has now. /dev/shm needs twice as much.",
        )
    if _are_many(figures, "shared_memory_full"):
        yield Change(
            "Enlarge /dev/shm, in Docker with --shm-size",
            f"It has no room for the budget of {budget:,.0f} MiB, and needs twice that.",
        )
    if _are_many(figures, "expired"):
        yield Change(f"Raise {LIFETIME}", "Media comes again after a longer pause than the cache allows.")


def _lost_patches(figures: Figures) -> Iterator[Change]:
    if lost := [name for name, value in sorted(figures.by("patch_applied", "patch").items()) if not value]:
        yield Change("Read the warnings in the server's log", f"It goes without {', '.join(lost)}.")


def _without_advice(figures: Figures, settings: Settings) -> str:
    if settings.get("language_only"):
        return "Encoder servers prepare this one's media. Ask them."
    # SGLang's own warm-up sends one image.
    items = figures.total("cache_hits_total") + figures.total("cache_misses_total")
    if items <= 1 and figures.total("tower_passes_total") <= ranks_of(settings):
        return "There is nothing to advise yet, since too little media has come."
    return "There is nothing to advise: the counters show no setting that would save this traffic more."


def render(figures: Figures, settings: Settings) -> str:
    [(info, _), *_], ranks = figures.labelled("info"), ranks_of(settings)
    lines = [f"{settings.get('served_model_name', 'An encoder')} under {info['mode']}, since its start"]
    lines += ["", "Saved", *(f"  {line}" for line in _saved(figures, ranks))]
    lines += ["", "Fixes that have acted, and how often", *(f"  {line}" for line in _fixes(figures))]
    lines += ["", "Still repeated", *(f"  {line}" for line in _repeated(figures, ranks)), ""]
    changes = [*_media_cache(figures), *_lost_patches(figures)]
    for number, change in enumerate(changes, 1):
        lines += [f"{number}. {change.setting}", textwrap.indent(textwrap.fill(change.why, 97), "   ")]
    return "\n".join(lines if changes else [*lines, _without_advice(figures, settings)])


def _is_an_encoder(server: Remote) -> bool:
    """Which has metrics, and does not tell its settings."""
    with contextlib.suppress(RemoteError):
        return "encoder" in server.figures().by("info", "role")
    return False


def main(url: str) -> int:
    server = Remote(url)
    try:
        settings, figures = {} if _is_an_encoder(server) else server.settings(), server.figures()
        if not figures.labelled("prepare_seconds_total"):
            raise server.error("its sglang_vl_fastpath is too old for this, or does not cover its model.")
    except RemoteError as error:
        print(error, file=sys.stderr)
        return 2
    print(render(figures, settings))
    return 0
