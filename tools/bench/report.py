"""Results as a table for the terminal, as Markdown, and as a chart."""

from pathlib import Path
from statistics import median

from tabulate import tabulate

from bench.results import CONFIDENCE, Ratio, Results, Row

_CHARTED = (
    "time",
    "TTFT median",
    "text TTFT P99",
    "longest wait",
    "tower passes",
)  # how a metric's name starts
_FEWEST_ROUNDS = 3  # for an interval. With two, its ends are 64 standard errors out
_WIDEST = 1000  # of an interval's high end over its low end


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _has_an_interval(row: Row, ratio: Ratio) -> bool:
    return ratio.low == ratio.high or (row.rounds >= _FEWEST_ROUNDS and ratio.high < _WIDEST * ratio.low)


def describe(row: Row) -> str:
    if row.unit == "MiB":
        return _describe_difference(row)
    if (ratio := row.ratio()) is None:
        return "needs more rounds" if row.rounds < 2 else ""
    if not _has_an_interval(row, ratio):
        return f"{number(ratio.value)}x (needs more rounds)"
    figures = f"{number(ratio.value)}x ({number(ratio.low)} to {number(ratio.high)})"
    return figures if ratio.verdict == "better" else f"{ratio.verdict}: {figures}"


def _describe_difference(row: Row) -> str:
    if (difference := row.difference()) is None:
        return "needs more rounds"
    value, low, high = (f"{amount:+,.0f}" for amount in difference)
    return f"{value} MiB ({f'{low} to {high}' if row.rounds >= _FEWEST_ROUNDS else 'needs more rounds'})"


def render(results: Results, markdown: bool = False) -> str:
    style = "github" if markdown else "simple"
    hardware = results.hardware
    machine = f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['gpu'] or 'no GPU'}"
    sections = [f"{machine}; {', '.join(f'{name} {version}' for name, version in results.packages.items())}"]
    for name in dict.fromkeys(row.name for row in results.rows):
        rows = [row for row in results.rows if row.name == name]
        sides = list(dict.fromkeys(side for row in rows for side in row.samples))
        headers = ["Case", "Metric", *sides, f"Gain ({CONFIDENCE:.0%} interval)"]
        table = tabulate([_cells(row, sides) for row in rows], headers, style, disable_numparse=True)
        sections.append(f"### {name}\n\n{table}" if markdown else f"{name}\n{table}")
    if results.agreement:
        sections.append(tabulate(results.agreement, "keys", style, floatfmt=".3g"))
    return "\n\n".join([*sections, *results.notes]) + "\n"


def _cells(row: Row, sides: list[str]) -> list[str]:
    medians = [number(median(row.samples[side])) if side in row.samples else "" for side in sides]
    return [row.case, f"{row.metric}, {row.unit}", *medians, describe(row)]


def chart(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    shown = [
        (row, ratio) for row in results.rows if row.metric.startswith(_CHARTED) and (ratio := row.ratio())
    ]
    figure = Figure(figsize=(9, 1.4 + 0.24 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colours = {"better": "tab:blue", "worse": "tab:red"}
    for place, (row, ratio) in enumerate(shown):
        if not _has_an_interval(row, ratio):
            axes.plot(ratio.value, place, "o", color="tab:gray", fillstyle="none")
            axes.annotate(f"  {describe(row)}", (ratio.value, place), va="center", fontsize=8)
            continue
        colour = colours.get(ratio.verdict, "tab:gray")
        axes.plot([ratio.low, ratio.high], [place, place], color=colour)
        axes.plot(ratio.value, place, "o", color=colour)
        axes.annotate(f" {number(ratio.value)}x", (ratio.high, place), va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(
        range(len(shown)), [f"{row.name}, {row.case}: {row.metric}" for row, _ in shown], fontsize=8
    )
    axes.set(xscale="log", xlabel=f"times faster ({CONFIDENCE:.0%} interval; grey: no measurable difference)")
    axes.set_ylim(len(shown), -1)
    axes.margins(x=0.12)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"{results.hardware['cpu']}, {results.hardware['gpu'] or 'no GPU'}", fontsize=10)
    figure.savefig(file, dpi=110)
