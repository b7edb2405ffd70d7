"""Rewrites the list of patches in docs/patches.md from their records."""

import os
from pathlib import Path

os.environ["SGLANG_VL_FASTPATH"] = "off"

from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches import PATCHES

PAGE = Path(__file__).parents[1] / "docs" / "patches.md"
MARK = "<!-- tools/patch_table.py writes the rest of this page -->\n"


def row(patch: Patch) -> list[str]:
    names = dict.fromkeys(
        target.partition(":")[2] for target in {**patch.replaces, **patch.wraps} or patch.takes_over
    )
    known = {other.name for other in PATCHES}
    needs = [name for name in patch.dependencies if name in known]
    why = (
        patch.why
        + (f" Needs `{'` or `'.join(needs)}`." if needs else "")
        + ("" if patch.default and patch.kind != "fix" else " Opt-in.")
    )
    targets = "<br>".join(f"`{name}`" for name in names)
    return [f"`{patch.name}`", patch.kind, str(patch.models), why, targets, patch.retire_when]


def page() -> str:
    rows = [["Patch", "Class", "Models", "Why", "Targets", "Retire when"], ["---"] * 6, *map(row, PATCHES)]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "".join(f"| {' | '.join(r)} |\n" for r in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
