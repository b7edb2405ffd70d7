"""Reads a video's container: which format it is, and whether it asks to be shown mirrored or stretched."""

import contextlib
import io
import math
import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, NamedTuple

VideoFile = bytes | str  # a file's content or its path

_HEAD_BYTES = 1024
_TS_PACKET_BYTES = (188, 192)  # without and with a time code. Each packet starts with a G
_WEBP_IS_ANIMATED = 0b10
_ASF_START = b"0&\xb2u"
_MATROSKA_START = b"\x1aE\xdf\xa3"
_FIRST_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_STREAM_HEADER_BYTES = 1 << 14  # AVI and ASF describe their first streams within so many
_MOST_CHILDREN = 256  # that are looked through. The tracks come early, or after a few large boxes

# The ids of Matroska's elements
_SEGMENT = 0x18538067
_TRACKS = 0x1654AE6B
_TRACK = 0xAE
_VIDEO = 0xE0
_PROJECTION = 0x7670
_YAW = 0x7673
_WIDTH, _HEIGHT = 0xB0, 0xBA
_SHOWN_WIDTH, _SHOWN_HEIGHT = 0x54B0, 0x54BA
_CROPS_ACROSS = (0x54CC, 0x54DD)
_CROPS_DOWN = (0x54AA, 0x54BB)
_UNIT = 0x54B2
_UNKNOWN_UNIT = 4


def head_of(file: VideoFile) -> bytes:
    if isinstance(file, bytes):
        return file[:_HEAD_BYTES]
    with open(file, "rb") as stream:
        return stream.read(_HEAD_BYTES)


def is_matroska(file: VideoFile) -> bool:
    return head_of(file).startswith(_MATROSKA_START)


def is_program_stream(file: VideoFile) -> bool:
    return head_of(file).startswith(b"\0\0\1\xba")


def is_avi(file: VideoFile) -> bool:
    head = head_of(file)
    return head[:4] == b"RIFF" and head[8:12] == b"AVI "


def is_animated_webp(file: VideoFile) -> bool:
    head = head_of(file)
    is_extended_webp = head[:4] == b"RIFF" and head[8:16] == b"WEBPVP8X" and len(head) > 20
    return is_extended_webp and bool(head[20] & _WEBP_IS_ANIMATED)


def is_mp4(file: VideoFile) -> bool:
    return head_of(file)[4:8] in _FIRST_MP4_BOXES


def is_transport_stream(file: VideoFile) -> bool:
    """Returns whether it is MPEG-TS, which may be cut at any byte."""
    head = head_of(file)
    return any(head[start::size][:4] == b"GGGG" for size in _TS_PACKET_BYTES for start in range(size))


def indexes_by_decoding_order(file: VideoFile) -> bool:
    head = head_of(file)
    return is_transport_stream(head) or is_program_stream(head) or is_avi(head)


class Display(NamedTuple):
    is_mirrored: bool = False
    pixel_aspect: float | None = None  # a pixel's width over its height. None leaves that to the codec


class _Node(NamedTuple):
    """A box of an MP4 file, or an element of a Matroska file."""

    stream: IO[bytes]
    parse_header: Callable[[bytes], tuple[object, int, int]]  # a child's name, header length and own length
    start: int
    stop: int

    def read(self, layout: str, offset: int = 0) -> tuple:
        self.stream.seek(self.start + offset)
        return struct.unpack(layout, self.stream.read(struct.calcsize(layout)))

    def children(self, name: object, offset: int = 0) -> Iterator["_Node"]:
        """Yields the children that have this name. They begin `offset` bytes into the node."""
        position = self.start + offset
        for _ in range(_MOST_CHILDREN):
            if position >= self.stop:
                return
            self.stream.seek(position)
            found, header_length, length = self.parse_header(self.stream.read(16))
            start = position + header_length
            position = min(start + length, self.stop)
            if found == name:
                yield self._replace(start=start, stop=position)

    def descend(self, *names: object) -> "_Node":
        """Returns the node at this path. Raises StopIteration if there is none."""
        node = self
        for name in names:
            node = next(node.children(name))
        return node


def read_display(file: VideoFile, track_index: int) -> Display:
    """Returns how the track asks to be shown.

    A file that does not say, or says it badly, gets the default.
    """
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        head = stream.read(_STREAM_HEADER_BYTES)
        size = stream.seek(0, io.SEEK_END)
        with contextlib.suppress(StopIteration, struct.error, ArithmeticError, IndexError):
            if head.startswith(_MATROSKA_START):
                return _matroska_display(_Node(stream, _parse_element, 0, size), track_index)
            if head.startswith(_ASF_START):
                return Display(pixel_aspect=_asf_pixel_aspect(head))
            if head.startswith(b"RIFF"):
                return Display(pixel_aspect=_avi_pixel_aspect(head))
            if is_mp4(head):
                return _mp4_display(_Node(stream, _parse_box, 0, size).descend(b"moov"), track_index)
    return Display()


def _avi_pixel_aspect(head: bytes) -> float | None:
    properties = head.partition(b"movi")[0].partition(b"vprp")[2]
    down, across, width, height = struct.unpack_from("<2H2I", properties, 24)
    return across * height / (down * width) or None


def _asf_pixel_aspect(head: bytes) -> float | None:
    across, down = (head.partition(f"AspectRatio{axis}\0".encode("utf-16-le"))[2][:2] for axis in "XY")
    return int.from_bytes(across, "little") / int.from_bytes(down, "little") or None


def _parse_box(head: bytes) -> tuple[object, int, int]:
    size, name = struct.unpack_from(">I4s", head)
    header_length = 8
    if size == 1:  # the real size follows, in 64 bits
        header_length, size = 16, int.from_bytes(head[8:])
    if size < header_length:  # a size of 0 means all that follows
        return name, header_length, 1 << 62
    return name, header_length, size - header_length


def _mp4_display(movie: _Node, track_index: int) -> Display:
    track = next(islice(movie.children(b"trak"), track_index, None))
    a, b, _, c, d, *_, width, height = _read_matrix(track.descend(b"tkhd"), 40)
    movie_a, movie_b, _, movie_c, movie_d, *_ = _read_matrix(movie.descend(b"mvhd"), 36)
    is_mirrored = (a * d - b * c) * (movie_a * movie_d - movie_b * movie_c) < 0

    descriptions = track.descend(b"mdia", b"minf", b"stbl", b"stsd")
    [codec_name] = descriptions.read("4s", 12)
    codec = next(descriptions.children(codec_name, 8))
    for box in codec.children(b"pasp", 78):
        across, down = box.read(">2I")
        if across and down:
            return Display(is_mirrored, across / down)

    # Without that box, the matrix or the track's size may stretch the picture.
    stored = codec.read(">2H", 24)
    shown = width >> 16, height >> 16
    pixel_aspect = math.hypot(a, b) / math.hypot(c, d)
    if all(shown) and shown not in (stored, stored[::-1]) and not any(codec.children(b"clap", 78)):
        pixel_aspect *= shown[0] * stored[1] / (shown[1] * stored[0])
    return Display(is_mirrored, pixel_aspect if pixel_aspect != 1 else None)


def _read_matrix(header: _Node, offset: int) -> tuple[int, ...]:
    """Returns the matrix's nine numbers, and then a track's width and height."""
    [version] = header.read("B")  # version 1 has longer times before the matrix
    return header.read(">11i", offset + 12 * version)


def _parse_element(head: bytes) -> tuple[object, int, int]:
    # The id and the size each tell their own length by their leading zeros.
    id_length = 9 - head[0].bit_length()
    size_length = 9 - head[id_length].bit_length()
    size = int.from_bytes(head[id_length : id_length + size_length]) % (1 << 7 * size_length)
    return int.from_bytes(head[:id_length]), id_length + size_length, size


def _matroska_display(root: _Node, track_index: int) -> Display:
    track = next(islice(root.descend(_SEGMENT, _TRACKS).children(_TRACK), track_index, None))
    video = track.descend(_VIDEO)

    def sum_of(*ids: int) -> int:
        elements = [element for name in ids for element in video.children(name)]
        return sum(
            int.from_bytes(element.read(f"{min(element.stop - element.start, 8)}s")[0])
            for element in elements
        )

    yaws = (yaw for projection in video.children(_PROJECTION) for yaw in projection.children(_YAW))
    is_mirrored = any(abs(yaw.read(">f" if yaw.stop - yaw.start == 4 else ">d")[0]) == 180 for yaw in yaws)
    if not (sum_of(_SHOWN_WIDTH) or sum_of(_SHOWN_HEIGHT)) or sum_of(_UNIT) == _UNKNOWN_UNIT:
        return Display(is_mirrored)
    width = sum_of(_WIDTH) - sum_of(*_CROPS_ACROSS)
    height = sum_of(_HEIGHT) - sum_of(*_CROPS_DOWN)
    pixel_aspect = (sum_of(_SHOWN_WIDTH) or width) * height / ((sum_of(_SHOWN_HEIGHT) or height) * width)
    return Display(is_mirrored, pixel_aspect if pixel_aspect > 0 else None)
