"""Prints what `inspect` has found, as text or as JSON."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.commands.inspect.views import View

SIDES = ("stock", "ours")

_WHY = {patch.name: patch.why for patch in PATCHES}
_MOST_TIMES = 12  # of a video's frames, in the text


class Finding(NamedTuple):
    """One file's result. Its views have no features, so that a large folder takes little memory."""

    path: Path
    stock: View
    ours: View

    @property
    def is_readable(self) -> bool:
        return not (self.stock.refusal and self.ours.refusal)

    @property
    def is_changed(self) -> bool:
        return self.stock.digest != self.ours.digest


def lines_of(finding: Finding) -> Iterator[str]:
    if not finding.is_readable:
        yield f"{finding.path}: cannot be read. {finding.ours.refusal}"
        return
    first = (finding.ours.entries or finding.stock.entries)[0]
    verdict = "changed" if finding.is_changed else "unchanged"
    yield f"{finding.path}: {first['kind']} of {first['source_width']}x{first['source_height']}, {verdict}"
    for side, view in zip(SIDES, (finding.stock, finding.ours)):
        if view.refusal:
            yield f"  {side:6} refuses it. {view.refusal}"
        for page, entry in enumerate(view.entries, 1):
            of_page = f"page {page}: " if len(view.entries) > 1 else ""
            size = f"{entry['width']}x{entry['height']}"
            yield f"  {side:6} {of_page}{size}, {entry['tokens']:,} tokens{_frames(entry)}"
    for name in sorted({name for entry in finding.ours.entries for name in entry["fixes"]}):
        yield textwrap.fill(f"{name}: {_WHY[name]}", 110, initial_indent="  ", subsequent_indent="    ")


def _frames(entry: dict[str, Any]) -> str:
    times = [f"{seconds:.2f}" for seconds in entry.get("frame_seconds", ())]
    if not times:
        return ""
    shown = times if len(times) <= _MOST_TIMES else [*times[: _MOST_TIMES - 2], "...", times[-1]]
    return f", {len(times)} frames at {' '.join(shown)} s"


def summary_of(findings: Sequence[Finding]) -> dict[str, int]:
    return {
        "files": len(findings),
        "unreadable": sum(not finding.is_readable for finding in findings),
        "changed": sum(finding.is_changed for finding in findings),
        "stock_tokens": sum(entry["tokens"] for finding in findings for entry in finding.stock.entries),
        "our_tokens": sum(entry["tokens"] for finding in findings for entry in finding.ours.entries),
    }


def summary_line(findings: Sequence[Finding]) -> str:
    counts = summary_of(findings)
    unreadable = f", and {counts['unreadable']} cannot be read" if counts["unreadable"] else ""
    return (
        f"The fixes change {counts['changed']} of {counts['files']} file(s){unreadable}. "
        f"Stock makes {counts['stock_tokens']:,} tokens in all, and we make {counts['our_tokens']:,}."
    )


def as_json(findings: Sequence[Finding], setting: str) -> str:
    files = []
    for finding in findings:
        sides = {
            side: {"media_details": view.entries or None, "error": view.refusal}
            for side, view in zip(SIDES, (finding.stock, finding.ours))
        }
        files.append({"path": str(finding.path), "changed": finding.is_changed, **sides})
    return json.dumps({"setting": setting, "files": files, "summary": summary_of(findings)}, indent=2)
