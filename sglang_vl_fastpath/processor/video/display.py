"""How a container asks to be shown, where torchcodec does not tell: mirrored, or stretched."""

import contextlib
import io
import math
import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from sglang_vl_fastpath.processor.video.in_order import Source

_MOST_CHILDREN = 256  # that are looked through. The tracks come early, or after a few large boxes
_HEADER = 1 << 14  # bytes, within which AVI and ASF describe their first streams
_ASF = b"0&\xb2u"
_MATROSKA = b"\x1aE\xdf\xa3"
_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION, _YAW = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x7670, 0x7673
_WIDTH, _HEIGHT, _SHOWN_WIDTH, _SHOWN_HEIGHT, _UNIT, _UNKNOWN_UNIT = 0xB0, 0xBA, 0x54B0, 0x54BA, 0x54B2, 4
_CROPS_ACROSS, _CROPS_DOWN = (0x54CC, 0x54DD), (0x54AA, 0x54BB)


class Display(NamedTuple):
    is_mirrored: bool = False
    pixel_shape: float | None = None  # its width over its height. None leaves that to the codec


class _Node(NamedTuple):
    """A box of an MP4 file, or an element of a Matroska file."""

    file: IO[bytes]
    header: Callable[[bytes], tuple[object, int, int]]  # gives a child's name, header length and own length
    start: int
    stop: int

    def read(self, layout: str, offset: int = 0) -> tuple:
        self.file.seek(self.start + offset)
        return struct.unpack(layout, self.file.read(struct.calcsize(layout)))

    def all(self, name: object, offset: int = 0) -> Iterator["_Node"]:
        at = self.start + offset
        for _ in range(_MOST_CHILDREN):
            if at >= self.stop:
                return
            self.file.seek(at)
            found, skipped, length = self.header(self.file.read(16))
            child = self._replace(start=at + skipped, stop=min(at + skipped + length, self.stop))
            yield from [child] * (found == name)
            at = child.stop

    def at(self, *names: object) -> "_Node":
        """Raises StopIteration if there is none."""
        return next(self.all(names[0])).at(*names[1:]) if names else self


def of(source: Source, track: int) -> Display:
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        head, size = file.read(8), file.seek(0, io.SEEK_END)
        with contextlib.suppress(StopIteration, struct.error, ArithmeticError, IndexError):  # it does not say
            if head.startswith(_MATROSKA):
                return _of_matroska(_Node(file, _element, 0, size), track)
            if head.startswith((b"RIFF", _ASF)):
                file.seek(0)
                return Display(False, (_of_asf if head.startswith(_ASF) else _of_avi)(file.read(_HEADER)))
            if head[4:] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
                return _of_mp4(_Node(file, _box, 0, size).at(b"moov"), track)
    return Display()


def _of_avi(head: bytes) -> float | None:
    header = head.partition(b"movi")[0]
    down, across, width, height = struct.unpack_from("<2H2I", header.partition(b"vprp")[2], 24)
    return across * height / (down * width) or None


def _of_asf(head: bytes) -> float | None:
    across, down = (head.partition(f"AspectRatio{axis}\0".encode("utf-16-le"))[2][:2] for axis in "XY")
    return int.from_bytes(across, "little") / int.from_bytes(down, "little") or None


def _box(head: bytes) -> tuple[object, int, int]:
    size, name = struct.unpack_from(">I4s", head)
    skipped, size = (16, int.from_bytes(head[8:])) if size == 1 else (8, size)
    return name, skipped, size - skipped if size >= skipped else 1 << 62  # 0 means all that follows


def _of_mp4(movie: _Node, number: int) -> Display:
    track = next(islice(movie.all(b"trak"), number, None))
    (a, b, _, c, d, *_, width, height), whole = _matrix(track.at(b"tkhd"), 40), _matrix(movie.at(b"mvhd"), 36)
    is_mirrored = (a * d - b * c) * (whole[0] * whole[4] - whole[1] * whole[3]) < 0
    table = track.at(b"mdia", b"minf", b"stbl", b"stsd")
    codec = next(table.all(table.read("4s", 12)[0], 8))
    for box in codec.all(b"pasp", 78):
        if all(spacing := box.read(">2I")):
            return Display(is_mirrored, spacing[0] / spacing[1])
    stored, shown = codec.read(">2H", 24), (width >> 16, height >> 16)
    is_stretched = all(shown) and shown not in (stored, stored[::-1]) and not any(codec.all(b"clap", 78))
    scale = math.hypot(a, b) / math.hypot(c, d)
    shape = scale * (shown[0] * stored[1] / (shown[1] * stored[0]) if is_stretched else 1)
    return Display(is_mirrored, shape if shape != 1 else None)


def _matrix(header: _Node, offset: int) -> tuple[int, ...]:
    """Its nine numbers, and then a track's width and height. Version 1 has longer times before them."""
    return header.read(">11i", offset + 12 * header.read("B")[0])


def _element(head: bytes) -> tuple[object, int, int]:
    name = 9 - head[0].bit_length()  # each of the two numbers tells its own length by its leading zeros
    size = 9 - head[name].bit_length()
    return (
        int.from_bytes(head[:name]),
        name + size,
        int.from_bytes(head[name : name + size]) % (1 << 7 * size),
    )


def _of_matroska(file: _Node, number: int) -> Display:
    video = next(islice(file.at(_SEGMENT, _TRACKS).all(_TRACK), number, None)).at(_VIDEO)

    def value(*names: int) -> int:
        found = (one for name in names for one in video.all(name))
        return sum(int.from_bytes(one.read(f"{min(one.stop - one.start, 8)}s")[0]) for one in found)

    yaws = (yaw for projection in video.all(_PROJECTION) for yaw in projection.all(_YAW))
    is_mirrored = any(abs(yaw.read(">f" if yaw.stop - yaw.start == 4 else ">d")[0]) == 180 for yaw in yaws)
    if not (value(_SHOWN_WIDTH) or value(_SHOWN_HEIGHT)) or value(_UNIT) == _UNKNOWN_UNIT:
        return Display(is_mirrored)
    width, height = value(_WIDTH) - value(*_CROPS_ACROSS), value(_HEIGHT) - value(*_CROPS_DOWN)
    shape = (value(_SHOWN_WIDTH) or width) * height / ((value(_SHOWN_HEIGHT) or height) * width)
    return Display(is_mirrored, shape if shape > 0 else None)
