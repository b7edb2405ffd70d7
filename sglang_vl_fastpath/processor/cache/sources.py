"""What identifies an image or a video: its bytes, and never where they came from.

A file can change at any moment, and no timestamp proves that it has not. So what is decoded is always a
private copy whose bytes have the digest.
"""

import hashlib
import json
import os
import stat
import tempfile
import uuid
import weakref
from typing import IO, Any, NamedTuple, Self

# Playlists, whose frames are in other files: HLS, FFmpeg's concat and DASH.
_REFERS_ELSEWHERE = (b"#EXTM3U", b"ffconcat", b"<")
_MOST_IN_MEMORY = 16 << 20  # a larger file is copied only if it turns out to be new, and not to memory
_BLOCK = 1 << 20


class Source(NamedTuple):
    digest: str | None  # None if the bytes cannot stand for the result
    content: Any  # its bytes, or the pixels that it came as
    path: str | None = None  # of a video file
    size: int = 0
    name: str | None = None  # SGLang's own, on its shorter way for images


class Snapshot:
    """A copy of a large file that has no name, and so goes with this object or with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.path = f"/proc/self/fd/{self._file.fileno()}"

    @classmethod
    def of_bytes(cls, content: bytes) -> Self:
        (snapshot := cls())._file.write(content)
        snapshot._file.flush()
        return snapshot

    @classmethod
    def of(cls, source: Source) -> Self | None:
        """None if the file is no longer what was digested. Raises OSError."""
        if source.digest is None or source.path is None or (file := _open(source.path)) is None:
            return None
        with file:
            digest = _digest(file, source.size, (snapshot := cls())._file)
        snapshot._file.flush()
        return snapshot if digest == source.digest else None


def identify(content: bytes | str) -> Source:
    """`content` is the media, or the path of a video."""
    if isinstance(content, bytes):
        return Source(None if _is_playlist(content) else hashlib.sha256(content).hexdigest(), content)
    file = _open(content)
    if file is None:
        return Source(None, None, content)  # the decoder will say what is wrong with it
    with file:
        if _is_playlist(os.pread(file.fileno(), 64, 0)):
            return Source(None, None, content)
        size = os.fstat(file.fileno()).st_size
        if size <= _MOST_IN_MEMORY:
            return identify(file.read(size))._replace(path=content)
        return Source(_digest(file, size), None, content, size)


def key_of(digest: str | None, *shaping: object) -> str:
    """Without a digest, a key that nothing else will ever have."""
    text = json.dumps([digest or uuid.uuid4().hex, *shaping], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def _is_playlist(start: bytes) -> bool:
    return start[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(_REFERS_ELSEWHERE)


def _open(path: str) -> IO[bytes] | None:
    """A regular file. Opening a pipe must neither wait nor wake its writer, so that is asked twice."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file
    file.close()
    return None


def _digest(file: IO[bytes], size: int, copy: IO[bytes] | None = None) -> str:
    digest = hashlib.sha256()
    while block := file.read(min(size, _BLOCK)):
        digest.update(block)
        size -= len(block)
        if copy:
            copy.write(block)
    return digest.hexdigest()
