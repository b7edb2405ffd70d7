"""The text that stands for an image or a video in a prompt, without its thousands of equal tokens.

A tokenizer cuts the text at special tokens first. So the ids of the full text are those of the short one,
with each pad token repeated.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Placeholder(NamedTuple):
    text: str  # each run of pad tokens cut to one
    runs: tuple[int, ...]


def shorten(text: str, pads: Iterable[str]) -> Placeholder:
    runs = []

    def cut(run: re.Match[str]) -> str:
        runs.append(len(run[0]) // len(run[1]))
        return run[1]

    return Placeholder(re.sub(rf"({'|'.join(map(re.escape, pads))})\1*+", cut, text), tuple(runs))


def fill(prompt: str, placeholders: Mapping[str, Sequence[Placeholder]]) -> Placeholder:
    """Put in place of each mark the next of its placeholders. There must be as many of those as marks."""
    waiting = {mark: iter(some) for mark, some in placeholders.items()}
    runs: list[int] = []

    def put(mark: re.Match[str]) -> str:
        placeholder = next(waiting[mark[0]])
        runs.extend(placeholder.runs)
        return placeholder.text

    return Placeholder(re.sub("|".join(map(re.escape, waiting)), put, prompt), tuple(runs))


def expand(ids: Sequence[int], pad_ids: Sequence[int], runs: Sequence[int]) -> np.ndarray:
    short = np.array(ids, np.int64)
    is_pad, repeats = np.isin(short, pad_ids), np.ones_like(short)
    if is_pad.sum() != len(runs):
        raise ValueError(
            f"The prompt has {is_pad.sum()} media placeholders in its tokens, and {len(runs)} in its text."
        )
    repeats[is_pad] = runs
    return short.repeat(repeats)
