"""The M-RoPE core: turns the spans that media take in a prompt into (time, row, column) positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglang_vl_fastpath.ops.cache import geometry_cache

_SHORT_TEXT = 64  # the text between a video's frames is a timestamp, and shorter than this
_COUNTING = np.tile(np.arange(2048), (3, 1))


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


def positions_from_spans(
    length: int, starts: Sequence[int], blocks: Sequence[Block]
) -> tuple[np.ndarray, int]:
    """Positions (3, length) of a prompt with `blocks[i]` at token `starts[i]`, and the next free position.

    Spans must be in order, apart and inside the prompt.
    """
    pieces, origins, sizes = [], [], []
    joined: dict[int, np.ndarray] = {}
    cursor = origin = 0
    previous = None
    for start, current in zip(starts, blocks):
        positions, tokens, extent = current
        text = start - cursor
        if current is previous and text < _SHORT_TEXT:
            # Frames repeat, so each is one piece together with the text before it.
            if text not in joined:
                joined[text] = np.concatenate((_text(text), positions + text), axis=1)
            pieces.append(joined[text])
            origins.append(origin)
            sizes.append(text + tokens)
        else:
            joined.clear()
            pieces += (_text(text), positions)
            origins += (origin, origin + text)
            sizes += (text, tokens)
        previous = current
        cursor = start + tokens
        origin += text + extent
    pieces.append(_text(length - cursor))
    origins.append(origin)
    sizes.append(length - cursor)

    result = np.concatenate(pieces, axis=1)
    result += np.array(origins).repeat(sizes)
    return result, origin + length - cursor


def _text(length: int) -> np.ndarray:
    if length <= _COUNTING.shape[1]:
        return _COUNTING[:, :length]
    return np.tile(np.arange(length), (3, 1))
