"""`advise --url`: what the package has saved a running server, what is still repeated, and what to change."""

import contextlib
import math
import sys
import textwrap
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from sglang_vl_fastpath.commands.remote import Figures, Remote, RemoteError, ranks_of
from sglang_vl_fastpath.patcher.settings import VARIABLE
from sglang_vl_fastpath.processor.cache.budget import VARIABLE as BUDGET

_KINDS = ("image", "video")
_WORTH_A_CHANGE = 0.02  # of all patches, or of all items
_MOST_OF_THEM = 0.95  # of the repeated patches: the last few may need a cache many times the size
_MOST_MB_ON_A_CARD = 4096  # SGLang takes it from the KV pool
_BUSY_REQUESTS, _BUSY_POOL_MB = (
    400,
    3072,
)  # from so many on, SGLang enlarges cuda_ipc's pool if it has no cache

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
    yield f"Long items were spared {figures.total('tower_passes_saved_total') / ranks:,.0f} tower passes."


def _repeated(figures: Figures, ranks: int) -> Iterator[str]:
    encoded, again = (figures.by(f"patches_{name}_total", "kind") for name in ("encoded", "encoded_again"))
    for kind, patches in sorted(encoded.items()):
        share = f" ({again[kind] / patches:.0%})" if again[kind] else ""
        counts = f"{again[kind] / ranks:,.0f} of its {patches / ranks:,.0f}"
        yield f"{kind.title()}s: the tower had seen {counts} patches before{share}."
    yield (
        f"The media cache evicted {figures.total('cache_evictions_total'):,.0f} items, "
        f"and prepared {figures.total('cache_repeated_misses_total'):,.0f} again."
    )


def _embedding_cache(figures: Figures, settings: Settings) -> Iterator[Change]:
    # What the present cache serves never reaches the count, and needs its room as well.
    present = int(figures.total("embedding_cache_bytes")) >> 20
    reach = sorted(
        (present + int(mb), n) for mb, n in figures.by("patches_reachable_total", "cache_mb").items()
    )
    spared = dict(zip((size for size, _ in reach), accumulate(patches for _, patches in reach)))
    most, worth = max(spared.values(), default=0), _WORTH_A_CHANGE * figures.total("patches_encoded_total")
    if most <= worth or settings.get("rl_on_policy_target"):  # under which SGLang keeps that cache off
        return
    size = needed = next(size for size in spared if spared[size] >= _MOST_OF_THEM * most)
    if (fitting := spared[min(needed, present + _MOST_MB_ON_A_CARD)]) > worth:
        size = next(size for size in spared if spared[size] == fitting)
    share = spared[size] / figures.total("patches_encoded_again_total")
    why = [f"An embedding cache of {size:,} MiB, and not {present:,}, spares {share:.0%} of the repeats."]
    why += [f"Nearly all of them would take {needed:,} MiB."] * (needed > size)
    why += ["SGLang takes it from each card's KV pool, and 1.0.1 never reads its host tier back."]
    words = [f"SGLANG_VLM_CACHE_SIZE_MB={size}", "SGLANG_VLM_HOST_CACHE_SIZE_MB=0"]
    if settings.get("mm_feature_transport") == "cuda_ipc":
        is_busy = not present and (settings.get("max_running_requests") or 0) >= _BUSY_REQUESTS
        words += [
            *[f"SGLANG_MM_FEATURE_CACHE_MB={_BUSY_POOL_MB}"] * is_busy,
            "--mm-feature-transport cuda_ipc",
        ]
        why += ["The rest keeps cuda_ipc as it is, which SGLang would turn off beside this cache."]
    yield Change(" ".join(words), " ".join(why))


def _media_cache(figures: Figures, settings: Settings) -> Iterator[Change]:
    if "media_cache" not in figures.by("patch_applied", "patch"):
        yield Change(
            "Try the media cache", f"It is off, through {BUDGET}=0 or {VARIABLE}, so repeats are not seen."
        )
        return
    budget, evictions = figures.total("cache_budget_bytes") / 2**20, figures.total("cache_evictions_total")
    again, items = figures.total("cache_repeated_misses_total"), figures.total("cache_misses_total")
    # Under cuda_ipc an item is prepared twice before it is kept, whatever the budget.
    is_by_design = settings.get("mm_feature_transport") == "cuda_ipc" and not evictions
    if again > _WORTH_A_CHANGE * items and not is_by_design:
        cause = f"evicted {evictions:,.0f} items" if evictions else "had no room for some items"
        why = f"The cache of {budget:,.0f} MiB {cause}, and {again:,.0f} were prepared again."
        yield Change(f"{BUDGET}={math.ceil(2 * budget)}", f"{why} /dev/shm must have twice that room.")
    elif evictions:
        yield Change(f"Leave {BUDGET} as it is", "Raise it once the items that the cache evicts come again.")


def _fixes(figures: Figures, settings: Settings) -> Iterator[Change]:
    selected, faults = figures.by("patch_applied", "patch"), figures.by("faults_total", "fix")
    if met := [fix for fix in sorted(faults) if faults[fix] and fix not in selected]:
        counts = ", ".join(f"{fix} {faults[fix]:,.0f} time(s)" for fix in met)
        yield Change(
            f"Add {','.join(f'+{fix}' for fix in met)} to {VARIABLE}",
            f"Requests met these faults of SGLang's: {counts}. A fix changes their answers.",
        )


def _lost_patches(figures: Figures, settings: Settings) -> Iterator[Change]:
    if lost := [name for name, value in sorted(figures.by("patch_applied", "patch").items()) if not value]:
        yield Change("Read the warnings in the server's log", f"It goes without {', '.join(lost)}.")


def _without_advice(figures: Figures, settings: Settings) -> str:
    if settings.get("language_only"):
        return "Encoder servers prepare this one's media. Ask them."
    # SGLang's own warm-up sends one image.
    items = figures.total("cache_hits_total") + figures.total("cache_misses_total")
    return (
        "No setting would save this traffic much more." if items > 1 else "Too little media has come to tell."
    )


def render(figures: Figures, settings: Settings) -> str:
    [(info, _), *_], ranks = figures.labelled("info"), ranks_of(settings)
    lines = [f"{settings.get('served_model_name', 'An encoder')} under {info['mode']}, since its start"]
    lines += ["", "Saved", *(f"  {line}" for line in _saved(figures, ranks))]
    lines += ["", "Still repeated", *(f"  {line}" for line in _repeated(figures, ranks)), ""]
    rules = (_embedding_cache, _media_cache, _fixes, _lost_patches)
    changes = [change for rule in rules for change in rule(figures, settings)]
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
