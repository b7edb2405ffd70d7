"""Whether two servers gave the same answers."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

Answer = list[tuple[str, list[float]]]  # each token, and the logprobs of the likeliest five


def compare(baseline: Mapping[str, Answer], ours: Mapping[str, Answer]) -> tuple[dict[str, Any], list[str]]:
    """The figures over all requests, and the names of those whose tokens differ."""
    found = {name: _one(baseline[name], ours[name]) for name in ours}
    figures = {
        "same tokens": f"{sum(same for same, _ in found.values())} of {sum(len(baseline[n]) for n in found)}",
        "largest logprob difference": max(difference for _, difference in found.values()),
    }
    return figures, [name for name, (same, _) in found.items() if same < len(baseline[name])]


def _one(baseline: Answer, ours: Answer) -> tuple[int, float]:
    same = len(list(takewhile(lambda pair: pair[0][0] == pair[1][0], zip(baseline, ours))))
    # A near tie can pick another token; after that one, the two continue different texts.
    pairs = zip(baseline[: same + 1], ours)
    return same, max((abs(a - b) for (_, one), (_, other) in pairs for a, b in zip(one, other)), default=0.0)


def in_words(baseline: Sequence[Answer], ours: Sequence[Answer]) -> str:
    figures, _ = compare(*({str(n): one for n, one in enumerate(side)} for side in (baseline, ours)))
    same, difference = figures.values()
    return f"{same} tokens are the same, and logprobs differ by at most {difference:.2g}"
