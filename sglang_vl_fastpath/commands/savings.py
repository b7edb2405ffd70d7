"""`advise --url`: what the package has saved a running server, what is still repeated, and what to change."""

import math
import sys
import textwrap
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from sglang_vl_fastpath.commands.remote import Figures, Remote, RemoteError
from sglang_vl_fastpath.media.cache.budget import VARIABLE as BUDGET
from sglang_vl_fastpath.patcher.settings import VARIABLE

_KINDS = ("image", "video")
_WORTH_A_CHANGE = 0.02  # of all patches
_MOST_OF_THEM = 0.95  # of the repeated patches: the last few may need a cache many times the size
_MOST_MB_ON_A_CARD = 4096  # it comes out of the memory that SGLang leaves free beside its KV pool


class Change(NamedTuple):
    setting: str
    why: str


def _saved(figures: Figures) -> Iterator[str]:
    spent, saved = (figures.by(f"{name}_seconds_total", "kind") for name in ("prepare", "saved"))
    for kind in _KINDS:
        yield f"{kind.title()}s: hits saved {saved[kind]:,.2f} s, and preparing took {spent[kind]:,.2f} s."
    hits, misses = figures.total("cache_hits_total"), figures.total("cache_misses_total")
    yield f"The media cache had {hits:,.0f} of {hits + misses:,.0f} items."
    yield f"Long items were spared {figures.total('tower_passes_saved_total'):,.0f} tower passes."


def _repeated(figures: Figures) -> Iterator[str]:
    encoded, again = (figures.by(f"patches_{name}_total", "kind") for name in ("encoded", "encoded_again"))
    for kind in _KINDS:
        share = f" ({again[kind] / encoded[kind]:.0%})" if again.get(kind) else ""
        yield (
            f"{kind.title()}s: the tower had seen {again.get(kind, 0):,.0f} "
            f"of its {encoded.get(kind, 0):,.0f} patches before{share}."
        )
    yield (
        f"The media cache evicted {figures.total('cache_evictions_total'):,.0f} items, "
        f"and prepared {figures.total('cache_repeated_misses_total'):,.0f} again."
    )


def _embedding_cache(figures: Figures, settings: Mapping[str, Any]) -> Iterator[Change]:
    again = figures.total("patches_encoded_again_total")
    if again <= _WORTH_A_CHANGE * figures.total("patches_encoded_total"):
        return
    # What the present cache serves never reaches the count, and needs its room as well.
    present = int(figures.total("embedding_cache_bytes")) >> 20
    sizes, patches = zip(
        *sorted((present + int(mb), n) for mb, n in figures.by("patches_reachable_total", "cache_mb").items())
    )
    spared = dict(zip(sizes, accumulate(patches)))
    needed = next(size for size in sizes if spared[size] >= _MOST_OF_THEM * spared[sizes[-1]])
    fitting = [size for size in sizes if size <= min(needed, present + _MOST_MB_ON_A_CARD)]
    size = next(size for size in sizes if spared[size] == spared[fitting[-1]])
    if not spared[size]:
        return
    setting = f"SGLANG_VLM_CACHE_SIZE_MB={size} SGLANG_VLM_HOST_CACHE_SIZE_MB=0"
    why = (
        f"An embedding cache of {size:,} MiB in place of {present:,} would have spared "
        f"{spared[size] / again:.0%} of the repeated patches. It takes that much of each card, outside "
        "--mem-fraction-static. "
    )
    if needed > size:
        why += f"Nearly all of them would take {needed - size:,} MiB more. "
    why += "The host tier saves nothing in SGLang 1.0.1, which never reads it back."
    if settings.get("mm_feature_transport") == "cuda_ipc":
        setting += " --mm-feature-transport cuda_ipc"
        why += " Without the flag, SGLang turns cuda_ipc off beside this cache."
    yield Change(setting, why)


def _media_cache(figures: Figures, settings: Mapping[str, Any]) -> Iterator[Change]:
    if not (evictions := figures.total("cache_evictions_total")):
        return
    budget, again = figures.total("cache_budget_bytes") / 2**20, figures.total("cache_repeated_misses_total")
    why = f"The cache of {budget:,.0f} MiB evicted {evictions:,.0f} items, "
    why += (
        f"and {again:,.0f} were prepared again. "
        if again
        else "which matters only once they come again. None has. "
    )
    yield Change(f"{BUDGET}={math.ceil(2 * budget)}", why + "/dev/shm must have twice that room.")


def _fixes(figures: Figures, settings: Mapping[str, Any]) -> Iterator[Change]:
    selected = figures.by("patch_applied", "patch")
    met = {
        fix: n for fix, n in sorted(figures.by("faults_total", "fix").items()) if n and fix not in selected
    }
    if met:
        counts = ", ".join(f"{fix} {count:,.0f} time(s)" for fix, count in met.items())
        yield Change(
            f"Add {','.join(f'+{fix}' for fix in met)} to {VARIABLE}",
            f"Requests met these faults of SGLang's: {counts}. A fix changes their answers.",
        )


def _lost_patches(figures: Figures, settings: Mapping[str, Any]) -> Iterator[Change]:
    if lost := [name for name, value in sorted(figures.by("patch_applied", "patch").items()) if not value]:
        yield Change("Read the warnings in the server's log", f"It goes without {', '.join(lost)}.")


def render(figures: Figures, settings: Mapping[str, Any]) -> str:
    [(info, _), *_] = figures.labelled("info")
    lines = [
        f"{settings.get('served_model_name')} under {info['mode']}, since the server started",
        "",
        "Saved",
    ]
    lines += [*(f"  {line}" for line in _saved(figures)), "", "Still repeated"]
    lines += [*(f"  {line}" for line in _repeated(figures)), ""]
    rules = (_embedding_cache, _media_cache, _fixes, _lost_patches)
    changes = [change for rule in rules for change in rule(figures, settings)]
    for number, change in enumerate(changes, 1):
        lines += [f"{number}. {change.setting}", textwrap.indent(textwrap.fill(change.why, 97), "   ")]
    return "\n".join(lines if changes else [*lines, "No setting would save this traffic much more."])


def main(url: str) -> int:
    server = Remote(url)
    try:
        settings, figures = server.settings(), server.figures()
        if not figures.labelled("prepare_seconds_total"):
            raise server.error(
                "the server's sglang_vl_fastpath is too old for this, or does not cover its model."
            )
    except RemoteError as error:
        print(error, file=sys.stderr)
        return 2
    print(render(figures, settings))
    return 0
