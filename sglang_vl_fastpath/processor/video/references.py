"""Finds out which frames of an H.264 or HEVC stream no other frame refers to.

PyAV reads the packets, since torchcodec does not show their bytes. Of those we read only the headers of their
NAL units. Whatever is unusual raises `Doubt`, and the whole stream is then decoded.
"""

import io
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from sglang_vl_fastpath.processor.video import container
from sglang_vl_fastpath.processor.video.container import VideoFile

if TYPE_CHECKING:
    import av

_START_CODE = re.compile(b"\0\0\1")
_PROGRESSIVE = 1  # FFmpeg's field order
_FILM_GRAIN = 19  # the one SEI message that changes later frames' pixels
_CONTINUED = 255  # in the type or the size of an SEI message

# The types of H.264's NAL units
_H264_SLICES = (1, 5)
_H264_IDR = 5
_H264_SEI = 6
_H264_PADDING = (9, 12)  # a delimiter, and filler
_H264_LAYERED = (2, 3, 4, 14, 15, 19, 20, 21)  # data partitions, scalable coding and several views
# How the header of a picture's first slice starts, if that is an I slice: its bits, and their number
_H264_INTRA_STARTS = ((0b10001000, 8), (0b1011, 4))

# The types of HEVC's NAL units
_HEVC_SLICES = range(32)
_HEVC_UNREFERENCED = range(0, 10, 2)  # by pictures of their own temporal layer
_HEVC_INTRA = range(16, 22)
_HEVC_SEI = (39, 40)
_HEVC_PADDING = (35, 38)


class Doubt(Exception):
    """The stream may need all its frames. The message says why."""


class PacketInfo(NamedTuple):
    pts: int
    is_key: bool
    is_recovery_point: bool  # a key frame of H.264 that is no IDR picture, as in an open GOP
    is_needed: bool  # by other frames


class Track(NamedTuple):
    packets: list[PacketInfo]  # in the order of decoding
    time_base: Fraction


class _Unit(NamedTuple):
    """What a NAL unit's header says."""

    is_needed: bool
    is_slice: bool = False
    is_intra: bool = False
    is_recovery_point: bool = False
    temporal_layer: int = 0


def read_track(file: VideoFile, stream_index: int) -> Track:
    """Returns what is known of each packet. Raises `Doubt`."""
    import av

    source = io.BytesIO(file) if isinstance(file, bytes) else file
    try:
        # The format is named, so that FFmpeg follows no playlist.
        with av.open(source, "r", format=_format_of(file)) as opened:
            streams = [stream for stream in opened.streams.video if stream.index == stream_index]
            if not streams or streams[0].codec_context is None or not streams[0].time_base:
                raise Doubt("PyAV does not find the video's track")
            return Track(_read_packets(opened, streams[0]), streams[0].time_base)
    except Doubt:
        raise
    except Exception as error:  # whatever PyAV makes of a file, torchcodec may still decode it
        raise Doubt(f"the video's packets cannot be read ({type(error).__name__})") from error


def _format_of(file: VideoFile) -> str:
    if container.is_mp4(file):
        return "mp4"
    if container.is_matroska(file):
        return "matroska"
    if container.is_transport_stream(file):
        return "mpegts"
    raise Doubt("the video's container is not MP4, Matroska or MPEG-TS")


def _read_packets(opened: "av.container.InputContainer", stream: "av.VideoStream") -> list[PacketInfo]:
    codec = stream.codec_context
    if codec.name not in ("h264", "hevc"):
        raise Doubt("the video is not in H.264 or HEVC")
    # In H.264 a frame's two fields may be two packets, of which neither may go without the other.
    if codec.name == "h264" and getattr(codec, "field_order", None) != _PROGRESSIVE:
        raise Doubt("the video may be interlaced")
    read_unit = _h264_unit if codec.name == "h264" else _hevc_unit
    length_bytes = _length_bytes(codec.name, codec.extradata or b"")

    packets = []
    layers = []
    for packet in opened.demux(stream):
        if packet.size == 0:  # PyAV ends with an empty one
            continue
        if packet.pts is None or packet.is_corrupt:
            raise Doubt("a packet of the video is damaged, or has no time")
        if packet.is_discard:  # there, stock's seeking may find another frame than the one it asks for
            raise Doubt("an edit list hides some of the video's frames")
        units = [read_unit(unit) for unit in _units(memoryview(packet), length_bytes)]
        first_slice = next((unit for unit in units if unit.is_slice), None)
        if first_slice is None or (packet.is_keyframe and not first_slice.is_intra):
            raise Doubt("the video has a packet without a picture, or a key frame that needs other frames")
        is_needed = any(unit.is_needed for unit in units)
        packets.append(PacketInfo(packet.pts, packet.is_keyframe, first_slice.is_recovery_point, is_needed))
        layers.append(first_slice.temporal_layer)

    # In HEVC, a picture that its own temporal layer does not need may be needed by a higher one.
    highest = max(layers, default=0)
    return [
        info._replace(is_needed=True) if layer < highest else info for info, layer in zip(packets, layers)
    ]


def _length_bytes(codec_name: str, extradata: bytes) -> int | None:
    """Returns the size of the length before each NAL unit, or None if start codes part the units."""
    if not extradata.startswith(b"\1"):
        return None
    return extradata[4 if codec_name == "h264" else 21] % 4 + 1


def _units(packet: memoryview, length_bytes: int | None) -> Iterator[memoryview]:
    if length_bytes is None:
        codes = list(_START_CODE.finditer(packet))
        for code, stop in zip(codes, [*(code.start() for code in codes[1:]), len(packet)]):
            yield packet[code.end() : stop]
        return
    while packet:
        stop = length_bytes + int.from_bytes(packet[:length_bytes])
        if stop > len(packet):
            raise Doubt("a packet of the video is damaged, or has no time")
        yield packet[length_bytes:stop]
        packet = packet[stop:]


def _h264_unit(unit: memoryview) -> _Unit:
    nal_ref_idc, kind = divmod(unit[0], 32)
    if kind in _H264_LAYERED:
        raise Doubt("the video has several layers or views")
    if kind in _H264_SLICES:
        is_idr = kind == _H264_IDR
        is_intra = is_idr or any(unit[1] >> 8 - count == bits for bits, count in _H264_INTRA_STARTS)
        return _Unit(nal_ref_idc != 0, is_slice=True, is_intra=is_intra, is_recovery_point=not is_idr)
    if kind == _H264_SEI:
        return _Unit(is_needed=_may_have_film_grain(unit[1:]))
    return _Unit(is_needed=kind not in _H264_PADDING)


def _hevc_unit(unit: memoryview) -> _Unit:
    kind = unit[0] >> 1
    if unit[0] & 1 or unit[1] >> 3:  # the bits of nuh_layer_id
        raise Doubt("the video has several layers or views")
    if kind in _HEVC_SLICES:
        return _Unit(kind not in _HEVC_UNREFERENCED, True, kind in _HEVC_INTRA, temporal_layer=unit[1] - 1)
    if kind in _HEVC_SEI:
        return _Unit(is_needed=_may_have_film_grain(unit[2:]))
    return _Unit(is_needed=kind not in _HEVC_PADDING)


def _may_have_film_grain(escaped: memoryview) -> bool:
    """Returns whether an SEI unit has that message, or one that is too long to look past."""
    messages = bytes(escaped).replace(b"\0\0\3", b"\0\0").rstrip(b"\0")
    start = 0
    while start + 1 < len(messages):  # the last byte ends the unit
        kind, size = messages[start : start + 2]
        if kind in (_FILM_GRAIN, _CONTINUED) or size == _CONTINUED:
            return True
        start += 2 + size
    return False
