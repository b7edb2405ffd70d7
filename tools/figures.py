"""Rewrites the tables of figures in the README and docs/benchmarks.md from the results in docs/results."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median

os.environ["SGLANG_VL_FASTPATH"] = "off"

from doc_tables import table_of
from sglang_vl_fastpath.commands.bench.report import describe, number
from sglang_vl_fastpath.commands.bench.results import Results, Row

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
MODELS = {"qwen3_vl": "Qwen3-VL", "qwen2_5_vl": "Qwen2.5-VL", "glm4v": "GLM-4.1V"}
_BLOCK = re.compile(r"(<!-- tools/figures.py writes (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_VIDEO, _TTFT = "text_beside_video", "TTFT median"
_PASSES, _WAIT = "tower passes per item", "longest wait for the HTTP process"
_TOKENS, _PNG = "prefilled tokens", "screenshots"
# The results of any other workload are in the family's own file.
_FILES = {"mixed_chat": "chats", "agent_window": "chats", _PNG: "png", "new_video": "new_video"}
_HEAD = ("Stock, ms", "Ours, ms", "Gain (99% interval)")


@functools.cache
def _rows(name: str) -> list[Row]:
    return Results.load(ROOT / f"docs/results/{name}.json").rows


def _row(family: str, case: str, metric: str) -> Row:
    rows = _rows(_FILES.get(case, family))
    return next(row for row in rows if (row.name, row.case, row.metric) == (family, case, metric))


def _cells(row: Row) -> list[str]:
    return [*(number(median(side)) for side in list(row.samples.values())[:2]), describe(row)]


def _change(row: Row) -> str:
    scale, unit = (1000, " s") if row.unit == "ms" else (1, "")
    form = ".2g" if unit or row.metric == _PASSES else ",.0f"  # a part of a video may be encoded twice
    change = " → ".join(f"{median(side) / scale:{form}}{unit}" for side in list(row.samples.values())[:2])
    return change if (ratio := row.ratio()) and ratio.verdict == "better" else f"{change}, within noise"


def headlines() -> str:
    lines = {
        "Tokens prefilled for three chats that add videos and images in turn": ("mixed_chat", _TOKENS),
        "TTFT in those chats": ("mixed_chat", _TTFT),
        "Tower passes for three agents that each keep 3 of their 6 screenshots": (
            "agent_window",
            "tower passes",
        ),
        "TTFT for those agents": ("agent_window", _TTFT),
        "TTFT for a new 30-second 720p video": ("new_video", _TTFT),
        "TTFT for a new question on a 30-second video": ("same_video", _TTFT),
        "Tower passes for a 60-second 720p video": (_VIDEO, _PASSES),
        "Another client's longest wait beside that video": (_VIDEO, _WAIT),
    }
    rows = ([line, *(_change(_row(name, *key)) for name in MODELS)] for line, key in lines.items())
    return table_of(["Stock → with the package", *MODELS.values()], rows)


def servers() -> str:
    lines = {
        "A 60-second video's TTFT": (_VIDEO, _TTFT),
        "Text clients' P99 TTFT beside it": (_VIDEO, "text TTFT P99"),
    }
    rows = [
        [line, model, *_cells(_row(name, *key))]
        for line, key in lines.items()
        for name, model in MODELS.items()
    ]
    more = {
        "TTFT for 8 known pages": "same_pages",
        "TTFT for an agent's 12th screenshot": "agent_screenshots",
        "TTFT for a new 1080p JPEG": "image",
    }
    rows += [[line, "Qwen3-VL", *_cells(_row("qwen3_vl", case, _TTFT))] for line, case in more.items()]
    png = _row("qwen3_vl", _PNG, "HTTP process CPU time a request")
    rows.append(["HTTP CPU time for a new 1080p PNG screenshot", "Qwen3-VL", *_cells(png)])
    return table_of(["Measure", "Model", *_HEAD], rows)


def new_video() -> str:
    rows = ([model, *_cells(_row(name, "new_video", _TTFT))] for name, model in MODELS.items())
    return table_of(["TTFT for `new_video`", *_HEAD], rows)


def ops() -> str:
    chosen = {
        "get_rope_index": "qwen3_vl, video 64x22x40",
        "compute_cu_seqlens_from_grid_numpy": "8192 rows",
        "add_rms_norm": "8192x1280 bf16",
        "add_layer_norm": "8192x1152 bf16",
        "add_pos_embed": "qwen3_vl, 1080p",
    }
    rows = (
        [f"`{row.name}`", row.case, *_cells(row)] for row in _rows("ops") if chosen.get(row.name) == row.case
    )
    return table_of(["Op", "Case", *_HEAD], rows)


_TABLES: dict[str, Callable[[], str]] = {
    table.__name__: table for table in (headlines, servers, new_video, ops)
}


def page(file: Path) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{_TABLES[block[2]]()}\n{block[3]}", file.read_text())


if __name__ == "__main__":
    for one in PAGES:
        one.write_text(page(one))
