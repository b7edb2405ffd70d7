"""Rewrites the list of patches in docs/patches.md, and the table of models, from the records."""

import os
from collections import defaultdict
from pathlib import Path

os.environ["SGLANG_VL_FASTPATH"] = "off"

from doc_tables import table_of
from sglang_vl_fastpath.catalog import PATCHES, RECORDS, coverage
from sglang_vl_fastpath.common.known import KNOWN
from sglang_vl_fastpath.patcher.engine import Engine, Status
from sglang_vl_fastpath.patcher.records import Patch

PAGE = Path(__file__).parents[1] / "docs" / "patches.md"
MARK = "<!-- tools/patch_table.py writes the rest of this page -->\n"
MODELS_PAGE = PAGE.with_name("compatibility.md")
MODELS_START, MODELS_END = "<!-- tools/patch_table.py writes this table -->\n", "<!-- end of the table -->\n"
# The patches of which a model needs one, for each gain that the page names
GAINS = [
    {"encode_once"},
    {"frame_slices"},
    {"media_cache"},
    {"embedding_cache"},
    {"chat_prefix"},
    {"qwen_media", "glm_media"},
    {"qwen_checks", "glm_checks"},
]


class AnyRelease(Engine):
    """So that the table does not depend on what is installed."""

    def has_trait(self, patch: Patch, name: str) -> bool:
        return False


def rows_of_patches() -> list[list[str]]:
    """Patches that differ only in their family share a row. The fixes have a page of their own."""
    known, alike = {patch.name for patch in PATCHES}, defaultdict(list)
    for patch in (patch for patch in PATCHES if patch.kind != "fix"):
        alike[patch.kind, patch.why + " It is opt-in." * (not patch.default)].append(patch)
    rows = []
    for (kind, why), patches in alike.items():
        needs = [name for patch in patches for name in patch.dependencies if name in known]
        shown = dict.fromkeys(
            f"`_{name.rpartition('_')[2]}`" if len(needs) > 1 else f"`{name}`" for name in needs
        )
        rows.append([", ".join(f"`{patch.name}`" for patch in patches), kind, why, ", ".join(shown)])
    return rows


def models_page() -> str:
    engine = AnyRelease(RECORDS, "", lambda: None)
    everything = [Status(patch.name, "applies", "", patch.kind, "", 0) for patch in RECORDS]
    alike = defaultdict(list)
    for name, model in KNOWN.items():
        found = coverage.for_model(engine, everything, model).rows
        gets = {row.name: row.kind for row in found if row.state == "applies"}
        assert all(gets.keys() & names for names in GAINS), f"the page promises too much for {name}"
        alike[str([*gets.values()].count("fix"))].append(name)
    rows = [[", ".join(names), fixes] for fixes, names in alike.items()]
    before, _, rest = MODELS_PAGE.read_text().partition(MODELS_START)
    table = table_of(["Models", "Fixes that they need"], rows)
    return f"{before}{MODELS_START}\n{table}\n{MODELS_END}{rest.partition(MODELS_END)[2]}"


def page() -> str:
    table = table_of(["Patches", "Class", "Why", "Needs"], rows_of_patches())
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{table}"


if __name__ == "__main__":
    PAGE.write_text(page())
    MODELS_PAGE.write_text(models_page())
