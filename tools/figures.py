"""Rewrites the tables of figures in the README and docs/benchmarks.md from the results in docs/results."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median

os.environ["SGLANG_VL_FASTPATH"] = "off"

from sglang_vl_fastpath.commands.bench.report import describe, number
from sglang_vl_fastpath.commands.bench.results import Results, Row

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
MODELS = {"qwen3_vl": "Qwen3-VL", "qwen2_5_vl": "Qwen2.5-VL", "glm4v": "GLM-4.1V"}
_BLOCK = re.compile(r"(<!-- tools/figures.py writes (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_VIDEO, _TTFT = "text_beside_video", "TTFT median"
_PASSES, _WAIT = "tower passes per item", "longest wait for the HTTP process"
_HEAD = ("Stock, ms", "Ours, ms", "Gain (99% interval)")


@functools.cache
def _rows(name: str) -> list[Row]:
    return Results.load(ROOT / f"docs/results/{name}.json").rows


def _row(name: str, case: str, metric: str) -> Row:
    return next(row for row in _rows(name) if (row.case, row.metric) == (case, metric))


def _cells(row: Row) -> list[str]:
    return [*(number(median(side)) for side in list(row.samples.values())[:2]), describe(row)]


def _change(row: Row) -> str:
    scale, unit = (1000, " s") if row.unit == "ms" else (1, "")
    change = " → ".join(f"{median(side) / scale:.2g}{unit}" for side in list(row.samples.values())[:2])
    return change if (ratio := row.ratio()) and ratio.verdict == "better" else f"{change}, within noise"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def headlines() -> str:
    lines = {
        "**One tower pass** for a 60-second 720p video: passes": (_VIDEO, _PASSES),
        "Its time to first token, beside text clients": (_VIDEO, _TTFT),
        "**Repeated media**: a new question on a 30-second video": ("same_video", _TTFT),
        "**A free event loop**: another client's longest wait": (_VIDEO, _WAIT),
    }
    rows = ([line, *(_change(_row(name, *key)) for name in MODELS)] for line, key in lines.items())
    return _table(["Stock → with the package", *MODELS.values()], rows)


def servers() -> str:
    lines = {
        "A 60-second video's TTFT": (_VIDEO, _TTFT),
        "The longest `/ping` beside it": (_VIDEO, _WAIT),
        "Text clients' P99 TTFT beside it": (_VIDEO, "text TTFT P99"),
        "TTFT for a known video": ("same_video", _TTFT),
        "TTFT for 8 known pages": ("same_pages", _TTFT),
    }
    rows = [
        [line, model, *_cells(_row(name, *key))]
        for line, key in lines.items()
        for name, model in MODELS.items()
    ]
    more = {"An agent's 12th screenshot": "agent_screenshots", "A new 1080p image": "image"}
    rows += [[line, "Qwen3-VL", *_cells(_row("qwen3_vl", case, _TTFT))] for line, case in more.items()]
    return _table(["Measure", "Model", *_HEAD], rows)


def settings() -> str:
    miss = _row("miss", "image", "HTTP process CPU time a request")
    policy = [_row("policy", _VIDEO, metric) for metric in ("text TTFT P99", _TTFT)]
    rows = [
        [
            "HTTP CPU time for a new image: floats without the cache, and `on` ([JSON](results/miss.json))",
            *_cells(miss),
        ],
        [
            "GLM's text P99: `on`, and with `shortest-prefill-first` ([JSON](results/policy.json))",
            *_cells(policy[0]),
        ],
        ["The video's own TTFT in that run", *_cells(policy[1])],
    ]
    return _table(["Measure", "First, ms", "Second, ms", _HEAD[-1]], rows)


def ops() -> str:
    chosen = {
        "get_rope_index": "qwen3_vl, video 64x22x40",
        "compute_cu_seqlens_from_grid_numpy": "512 rows",
        "add_rms_norm": "8192x1280 bf16",
        "add_layer_norm": "8192x1152 bf16",
        "add_pos_embed": "qwen3_vl, 1080p",
        "image_processor": "qwen3_vl, 1920x1080",
        "decode_mrope": "batch 64",
        "pad_tokens": "qwen3_vl, 60 s of 720p",
    }
    rows = (
        [f"`{row.name}`", row.case, *_cells(row)] for row in _rows("ops") if chosen.get(row.name) == row.case
    )
    return _table(["Op", "Case", *_HEAD], rows)


_TABLES: dict[str, Callable[[], str]] = {
    table.__name__: table for table in (headlines, servers, settings, ops)
}


def page(file: Path) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{_TABLES[block[2]]()}\n{block[3]}", file.read_text())


if __name__ == "__main__":
    for one in PAGES:
        one.write_text(page(one))
