"""What is to become of one image or video. A plan is made before anything is allocated, and is pure."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torchvision.transforms import InterpolationMode

from sglang_vl_fastpath.processor.form import Form, Sides
from sglang_vl_fastpath.processor.upstream import Config

STEP = 2  # frames in a time step, which `total_pixels` counts as one
USUAL_RATE = 2.0  # at which a file is sampled, and which a list of frames is taken to have


class Rules(NamedTuple):
    """What the checkpoint and the server lay down for one kind of media."""

    form: Form
    config: Config
    fixes: frozenset[str]  # those that are on


class Probe(NamedTuple):
    """What is known of a video before it is decoded."""

    length: int
    rate: float  # frames a second, on average
    sides: Sides  # as a player shows it
    # A list is sized as a file is. Frames that are `given` go to transformers as they came.
    origin: Literal["file", "list", "given"] = "file"
    times: tuple[float, ...] | None = None  # of each frame, where the rate varies
    fixes: frozenset[str] = frozenset()  # that acted on the way here
    stored: Sides | None = None  # as it is decoded, if its pixels are not square
    flip: int | None = None  # the axis to mirror once it is decoded, counted from the last

    @property
    def seconds(self) -> float:
        return self.length / self.rate


class Resize(NamedTuple):
    size: Sides
    filter: InterpolationMode = InterpolationMode.BICUBIC


@dataclass(frozen=True)
class Plan:
    form: Form
    sides: Sides  # as it is decoded
    first: Resize | None = None  # before the form's own resize
    numbers: tuple[int, ...] = (0,)  # of the frames to take
    seconds: tuple[float, ...] = ()  # at which each of those is shown
    step_seconds: float | None = None  # between two time steps, for a model whose positions count time
    fixes: frozenset[str] = frozenset()  # that act on it
    flip: int | None = None

    @property
    def size(self) -> Sides:
        return self.form.final_size(self.first.size if self.first else self.sides, len(self.numbers))

    @property
    def grid(self) -> tuple[int, int, int]:
        (height, width), patch = self.size, self.form.patch
        return -(-len(self.numbers) // self.form.temporal), height // patch, width // patch

    @property
    def patches(self) -> int:
        return math.prod(self.grid)


def is_uneven(pixel_shape: float) -> bool:
    """Encoders write shapes that are nearly square after scaling, and absurd ones by mistake."""
    return 1.02 < max(pixel_shape, 1 / pixel_shape) <= 8


def as_shown(sides: Sides, pixel_shape: float) -> Sides:
    """Stretched, so that no detail is lost before the one resize."""
    height, width = sides
    return (height, round(width * pixel_shape)) if pixel_shape >= 1 else (round(height / pixel_shape), width)


def even(frames: float) -> int:
    return max(int(frames) // STEP * STEP, STEP)


def fitting_floor(sides: Sides, least: float, most: float, factor: int) -> float:
    """A frame below `least` is enlarged and rounded up, which must not take it past `most`."""

    def enlarged(to: float) -> int:
        scale = math.sqrt(to / math.prod(sides))
        return math.prod(math.ceil(side * scale / factor) * factor for side in sides)

    if math.prod(max(round(side / factor), 1) * factor for side in sides) >= least:
        return least
    while least > 1 and enlarged(least) > most:
        least *= 0.98
    return least
