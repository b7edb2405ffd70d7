"""Identifies an image or a video by its bytes, and never by where they came from.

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
from typing import IO, NamedTuple, Self

_PLAYLIST_STARTS = (
    b"#EXTM3U",
    b"ffconcat",
    b"<",
)  # HLS, FFmpeg's concat and DASH keep their frames elsewhere
_MOST_IN_MEMORY = 16 << 20  # a larger file is copied only if it turns out to be new, and then to a disk
_BLOCK = 1 << 20


class FileDigest(NamedTuple):
    digest: str | None = None  # None if the file's bytes cannot stand for the result
    content: bytes | None = None  # None for a large file
    size: int = 0


class Snapshot:
    """A copy of a large file. It has no name, and so goes with this object or with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.path = f"/proc/self/fd/{self._file.fileno()}"

    @classmethod
    def of_bytes(cls, content: bytes) -> Self:
        snapshot = cls()
        snapshot._file.write(content)
        snapshot._file.flush()
        return snapshot

    @classmethod
    def of_file(cls, path: str, digest: str, size: int) -> Self | None:
        """Returns a copy, or None if the file no longer has this digest. Raises OSError."""
        file = _open_regular_file(path)
        if file is None:
            return None
        snapshot = cls()
        with file:
            copied_digest = _digest_stream(file, size, snapshot._file)
        snapshot._file.flush()
        return snapshot if copied_digest == digest else None


def digest_bytes(content: bytes) -> str | None:
    """Returns None for a playlist, whose bytes say nothing of its frames."""
    return None if _is_playlist(content) else hashlib.sha256(content).hexdigest()


def digest_file(path: str) -> FileDigest:
    """Returns no digest for a playlist, or for a file that cannot be read.

    The decoder will say what is wrong.
    """
    file = _open_regular_file(path)
    if file is None:
        return FileDigest()
    with file:
        if _is_playlist(os.pread(file.fileno(), 64, 0)):
            return FileDigest()
        size = os.fstat(file.fileno()).st_size
        if size > _MOST_IN_MEMORY:
            return FileDigest(_digest_stream(file, size), None, size)
        content = file.read(size)
        return FileDigest(digest_bytes(content), content, size)


def key_of(digest: str | None, *shaping: object) -> str:
    """Returns a key for a digest and all that shapes its result.

    Without a digest, the key is a unique one.
    """
    text = json.dumps([digest or uuid.uuid4().hex, *shaping], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def _is_playlist(start: bytes) -> bool:
    return start[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(_PLAYLIST_STARTS)


def _open_regular_file(path: str) -> IO[bytes] | None:
    """Returns None for anything else. Opening a pipe would wake its writer, so the type is checked twice."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file
    file.close()
    return None


def _digest_stream(file: IO[bytes], size: int, copy: IO[bytes] | None = None) -> str:
    """Returns the digest of the file's first `size` bytes, which it also writes to `copy`."""
    digest = hashlib.sha256()
    while block := file.read(min(size, _BLOCK)):
        digest.update(block)
        size -= len(block)
        if copy:
            copy.write(block)
    return digest.hexdigest()
