"""The names for a kind of media and for a size, which all of the processor uses."""

from typing import Literal

Kind = Literal["image", "video"]
KINDS: tuple[Kind, ...] = ("image", "video")

SizeHW = tuple[int, int]  # the height and the width, in pixels
