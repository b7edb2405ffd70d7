"""The M-RoPE core: turns the spans that media take in a prompt into (time, row, column) positions."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sglang_vl_fastpath.ops.cache import geometry_cache

Span = tuple[
    int, int, Iterator["Block"]
]  # its first token, the one after its last, and where its block comes from


class IrregularPrompt(ValueError):
    """The input is not a prompt whose runs of media tokens match its grids one to one."""


class Block(NamedTuple):
    """The tokens of one image, frame or video, positioned from zero."""

    positions: np.ndarray  # (3, tokens)
    tokens: int
    extent: int  # its largest position plus one: where the next text resumes


@geometry_cache
def block(frames: int, rows: int, columns: int) -> Block:
    positions = np.indices((frames, rows, columns), np.int64).reshape(3, -1)
    return Block(positions, positions.shape[1], max(frames, rows, columns))


def timed_block(times: np.ndarray, rows: int, columns: int) -> Block:
    """A block whose frames stand at `times` instead of at 0, 1, 2..."""
    positions = np.empty((3, len(times), rows * columns), np.int64)
    positions[0] = times[:, None]
    positions[1:] = block(1, rows, columns).positions[1:, None]
    return Block(positions.reshape(3, -1), positions[0].size, max(int(times.max()) + 1, rows, columns))


def positions_from_spans(length: int, spans: Iterable[Span]) -> tuple[np.ndarray, int]:
    """Positions (3, length) of a prompt, and the next free position. `spans` are in order and apart."""
    out = np.empty((3, length), np.int64)
    cursor = origin = 0
    for text, current, count in _stretches(spans):
        # Each stretch is `count` times some text and a block, written once and then shifted.
        size, advance = text + current.tokens, text + current.extent
        first = target = out[:, cursor : cursor + count * size]
        if count > 1:
            first = np.empty((3, size), np.int64)
        first[:, :text] = np.arange(origin, origin + text)
        np.add(current.positions, origin + text, out=first[:, text:])
        if count > 1:
            target.reshape(3, count, size)[:] = first[:, None]
            target += np.arange(0, count * advance, advance).repeat(size)
        cursor += count * size
        origin += count * advance
    end = origin + length - cursor
    out[:, cursor:] = np.arange(origin, end)
    return out, end


def _stretches(spans: Iterable[Span]) -> Iterator[tuple[int, Block, int]]:
    """(text tokens, block, count) for spans that repeat, as a video's frames and timestamps do."""
    last_text, last, tokens, count, cursor = 0, None, 0, 0, 0
    for start, end, source in spans:
        current = next(source, None)
        if current is not last or start - cursor != last_text or end - start != tokens:
            if current is None or current.tokens != end - start:
                raise IrregularPrompt("a run of media tokens does not match its grid")
            if last is not None:
                yield last_text, last, count
            last_text, last, tokens, count = start - cursor, current, end - start, 0
        count += 1
        cursor = end
    if last is not None:
        yield last_text, last, count
