"""Rewrites the list of patches in docs/patches.md, and the table of models, from the records."""

import os
from pathlib import Path

os.environ["SGLANG_VL_FASTPATH"] = "off"

from sglang_vl_fastpath.patcher.engine import Engine, Status
from sglang_vl_fastpath.patcher.records import Patch
from sglang_vl_fastpath.patches import PATCHES, RECORDS, coverage
from sglang_vl_fastpath.patches.known import KNOWN

PAGE = Path(__file__).parents[1] / "docs" / "patches.md"
MARK = "<!-- tools/patch_table.py writes the rest of this page -->\n"
MODELS_PAGE = PAGE.with_name("compatibility.md")
MODELS_START, MODELS_END = "<!-- tools/patch_table.py writes this table -->\n", "<!-- end of the table -->\n"
# Each gain of the README's, with the patches of which one gives it
GAINS = {
    "One tower pass": ["encode_once"],
    "Repeated media": ["media_cache"],
    "A free event loop": ["qwen_media", "glm_media"],
    "Bytes": ["byte_pixels"],
    "Slices": ["frame_slices"],
    "Tower graphs": ["tower_graph"],
    "Checks": ["qwen_checks", "glm_checks"],
}


class AnyRelease(Engine):
    """So that the table does not depend on what is installed."""

    def has_trait(self, patch: Patch, name: str) -> bool:
        return False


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


def models_page() -> str:
    engine = AnyRelease(RECORDS, "", lambda: None)
    everything = [Status(patch.name, "applies", "", patch.kind, "", 0) for patch in RECORDS]
    rows = [["Model", *GAINS, "Fixes"], ["---"] * (len(GAINS) + 2)]
    for name, model in KNOWN.items():
        gets = {
            r.name: r.kind for r in coverage.for_model(engine, everything, model).rows if r.state == "applies"
        }
        gains = ["yes" if gets.keys() & names else "no" for names in GAINS.values()]
        rows.append([name, *gains, str([*gets.values()].count("fix"))])
    before, _, rest = MODELS_PAGE.read_text().partition(MODELS_START)
    table = "".join(f"| {' | '.join(r)} |\n" for r in rows)
    return f"{before}{MODELS_START}\n{table}\n{MODELS_END}{rest.partition(MODELS_END)[2]}"


def page() -> str:
    rows = [["Patch", "Class", "Models", "Why", "Targets", "Retire when"], ["---"] * 6, *map(row, PATCHES)]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "".join(f"| {' | '.join(r)} |\n" for r in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
    MODELS_PAGE.write_text(models_page())
