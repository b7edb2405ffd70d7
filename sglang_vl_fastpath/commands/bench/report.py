"""Results as a table for the terminal, as Markdown, and as a chart."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

from sglang_vl_fastpath.commands.bench.results import CONFIDENCE, Ratio, Results, Row

# The rows that answer the question, by how their metric's name starts
_LEADING = ("time", "TTFT median", "tower passes", "prefilled tokens", "text TTFT P99", "longest wait")
_IN_WORDS = {
    "text_beside_video": "A 60-second video beside text clients",
    "same_video": "A new question on a known video",
    "same_pages": "A new question on known pages",
    "agent_screenshots": "An agent's newest screenshot",
    "agent_window": "An agent that keeps three screenshots",
    "mixed_chat": "A chat that adds videos and images",
}
_FEWEST_ROUNDS = 3  # for an interval. With two, its ends are 64 standard errors out
_WIDEST = 1000  # of an interval's high end over its low end


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _has_an_interval(row: Row, ratio: Ratio) -> bool:
    return ratio.low == ratio.high or (row.rounds >= _FEWEST_ROUNDS and ratio.high < _WIDEST * ratio.low)


def describe(row: Row) -> str:
    if len(row.samples) < 2:
        return ""
    if row.unit == "MiB":
        return _describe_difference(row)
    ratio = row.ratio()
    if ratio is None:
        return "needs more rounds" if row.rounds < 2 else ""
    against = "; the medians point the other way, since the rounds disagree" * _is_against_medians(row, ratio)
    if not _has_an_interval(row, ratio):
        return f"{number(ratio.value)}x (needs more rounds){against}"
    figures = f"{number(ratio.value)}x ({number(ratio.low)} to {number(ratio.high)})"
    return (figures if ratio.verdict == "better" else f"{ratio.verdict}: {figures}") + against


def _is_against_medians(row: Row, ratio: Ratio) -> bool:
    baseline, ours, *_ = map(median, row.samples.values())
    return (ours - baseline if row.higher_is_better else baseline - ours) * (ratio.value - 1) < 0


def _describe_difference(row: Row) -> str:
    difference = row.difference()
    if difference is None:
        return "needs more rounds"
    value, low, high = (f"{amount:+,.0f}" for amount in difference)
    return f"{value} MiB ({f'{low} to {high}' if row.rounds >= _FEWEST_ROUNDS else 'needs more rounds'})"


def render(results: Results, markdown: bool = False, all_rows: bool = True) -> str:
    shown = results.rows if all_rows or results.command != "serve" else _leading(results.rows)
    style = "github" if markdown else "simple"
    hardware = results.hardware
    machine = f"{hardware.get('cpu')}, {hardware.get('cores')} cores, {hardware.get('gpu') or 'no GPU'}"
    sections = [f"{machine}; {', '.join(f'{name} {version}' for name, version in results.packages.items())}"]
    for name in dict.fromkeys(row.name for row in shown):
        rows = [row for row in shown if row.name == name]
        sides = list(dict.fromkeys(side for row in rows for side in row.samples))
        headers = ["Case", "Metric", *sides, f"Gain ({CONFIDENCE:.0%} interval)"]
        table = tabulate([_cells(row, sides) for row in rows], headers, style, disable_numparse=True)
        sections.append(f"### {name}\n\n{table}" if markdown else f"{name}\n{table}")
    if results.agreement:
        sections.append(tabulate(results.agreement, "keys", style, floatfmt=".3g"))
    if hidden := len(results.rows) - len(shown):
        sections.append(f"{hidden} more rows are shown with --all-rows, and --json keeps them.")
    return "\n\n".join([*sections, *results.notes]) + "\n"


def _leading(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.metric.startswith(_LEADING)] or rows


def _cells(row: Row, sides: list[str]) -> list[str]:
    medians = [number(median(row.samples[side])) if side in row.samples else "" for side in sides]
    return [row.case, f"{row.metric}, {row.unit}", *medians, describe(row)]


def _charted(results: Results) -> dict[str, list[tuple[str, Row, Ratio]]]:
    """Under each heading, the rows that differ only in their model, or in an op's case."""
    groups = defaultdict(list)
    for row in results.rows:
        if row.metric.startswith(_LEADING) and (ratio := row.ratio()):
            subject, label = (row.case, row.name) if results.command == "serve" else (row.name, row.case)
            groups[f"{_IN_WORDS.get(subject, subject)}: {row.metric}"].append((label, row, ratio))
    return groups


def _plot(axes: Any, place: int, row: Row, ratio: Ratio) -> None:
    if not _has_an_interval(row, ratio):
        axes.plot(ratio.value, place, "o", color="tab:gray", fillstyle="none")
        axes.annotate(f"  {describe(row)}", (ratio.value, place), va="center", fontsize=8)
        return
    colour = {"better": "tab:blue", "worse": "tab:red"}.get(ratio.verdict, "tab:gray")
    axes.plot([ratio.low, ratio.high], [place, place], color=colour)
    axes.plot(ratio.value, place, "o", color=colour)
    axes.annotate(f"  {number(ratio.value)}x", (ratio.high, place), va="center", fontsize=8)


def chart(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    labels: list[str] = []
    for heading, rows in _charted(results).items():
        text = axes.text(0.01, len(labels), heading, transform=axes.get_yaxis_transform(), va="center")
        text.set(fontsize=8, fontweight="bold", backgroundcolor="white")
        labels.append("")
        for label, row, ratio in rows:
            _plot(axes, len(labels), row, ratio)
            labels.append(label)
    figure.set_size_inches(9, 1.4 + 0.24 * len(labels))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.tick_params(left=False)
    axes.set_xscale("log")
    axes.set_xlabel(
        f"The baseline divided by ours ({CONFIDENCE:.0%} interval; grey: no measurable difference)"
    )
    axes.set_ylim(len(labels), -1)
    axes.margins(x=0.12)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if axes.get_xlim()[1] < 100 else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"{results.hardware.get('cpu')}, {results.hardware.get('gpu') or 'no GPU'}", fontsize=10)
    figure.savefig(file, dpi=110)
