"""What identifies an image or a video: its bytes, and never where they came from."""

import hashlib
import json
import os
import stat
import uuid
from typing import NamedTuple

# Playlists, whose frames are in other files: HLS, FFmpeg's concat and DASH.
_REFERS_ELSEWHERE = (b"#EXTM3U", b"ffconcat", b"<")


class Source(NamedTuple):
    content: bytes | str  # or the path of a video, which its decoder reads for itself
    digest: str | None  # None if the content cannot stand for the result
    version: tuple[int, ...] | None = None  # of a file, before it was read

    def still_holds(self) -> bool:
        """Whether what has been decoded since is what the digest says."""
        return self.digest is not None and (
            isinstance(self.content, bytes) or _version(self.content) == self.version
        )


def identify(content: bytes | str) -> Source:
    if isinstance(content, bytes):
        return Source(content, None if _is_playlist(content) else hashlib.sha256(content).hexdigest())
    if (version := _version(content)) is None or not os.access(content, os.R_OK):
        return Source(content, None)  # the decoder will say what is wrong with it
    with open(content, "rb") as file:
        if _is_playlist(file.peek()):
            return Source(content, None)
        return Source(content, hashlib.file_digest(file, "sha256").hexdigest(), version)


def key_of(digest: str | None, *shaping: object) -> str:
    """Without a digest, a key that nothing else will ever have."""
    text = json.dumps([digest or uuid.uuid4().hex, *shaping], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def _is_playlist(start: bytes) -> bool:
    return start[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(_REFERS_ELSEWHERE)


def _version(path: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return (
        (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if is_file else None
    )
