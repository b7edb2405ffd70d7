"""A user's own images and videos, which are checked before any server boots."""

import mimetypes
import os
import stat
from pathlib import Path
from typing import NamedTuple

import psutil
from PIL import Image, UnidentifiedImageError

from sglang_vl_fastpath.commands.bench.workloads import Workload, chat
from sglang_vl_fastpath.testing.samples import data_url

_COPIES = 10  # of a file, in base64 and in JSON, between the client and the server
# Python's own table lacks these, or takes them for something else.
_VIDEO_TYPES = {
    ".3gp": "video/3gpp",
    ".flv": "video/x-flv",
    ".m2ts": "video/mp2t",
    ".m4v": "video/mp4",
    ".mkv": "video/x-matroska",
    ".mts": "video/mp2t",
    ".ts": "video/mp2t",
    ".wmv": "video/x-ms-wmv",
}


class MediaFile(NamedTuple):
    path: Path
    size: int  # bytes
    media_type: str
    width: int
    height: int
    seconds: float | None = None  # of a video that states its duration

    @property
    def kind(self) -> str:
        return self.media_type.partition("/")[0]

    def url(self) -> str:
        return data_url(self.path.read_bytes(), self.media_type)


def files_below(folder: Path) -> list[Path]:
    """All but the hidden ones. A folder that cannot be listed is among them, so that `examine` names it."""
    found, seen, errors = list[Path](), set[str](), list[OSError]()
    for parent, folders, files in os.walk(folder, onerror=errors.append, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen  # links can go round in a circle
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        found += [Path(parent, name) for name in files if is_new and not name.startswith(".")]
    return sorted(found + [Path(error.filename) for error in errors])


def examine(file: Path) -> MediaFile:
    """Raises ValueError with the cause, if this is no image or video that can be decoded and sent."""
    named = _VIDEO_TYPES.get(file.suffix.lower()) or mimetypes.guess_type(file.name)[0] or ""
    try:
        if file.is_dir():
            os.listdir(file)
        if not stat.S_ISREG(file.stat().st_mode):  # reading a pipe could wait for ever
            raise ValueError("not a regular file")
        media = _video(file, named) if named.startswith("video/") else _image(file)
    except UnidentifiedImageError:
        if named.startswith("image/"):
            raise ValueError("it is damaged, or in a format that Pillow does not read") from None
        raise ValueError("it is no image, and its name is not that of a video") from None
    except Exception as error:  # each decoder has errors of its own
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ValueError(f"it cannot be read ({cause})") from None
    if _COPIES * media.size > psutil.virtual_memory().available:
        raise ValueError(f"its {media.size >> 20:,} MiB are too much to send in one request with this memory")
    return media


def _image(file: Path) -> MediaFile:
    with Image.open(file) as image:
        image.load()
        return MediaFile(file, file.stat().st_size, f"image/{image.format}".lower(), *image.size)


def _video(file: Path, media_type: str) -> MediaFile:
    import av  # which SGLang does not bring

    with av.open(str(file.absolute())) as clip:  # FFmpeg would take `10:30.mp4` for a URL
        frame = next(clip.decode(video=0), None) if clip.streams.video else None
        if frame is None:
            raise ValueError("it has no video frames")
        seconds = clip.duration / av.time_base if clip.duration else None
        return MediaFile(file, file.stat().st_size, media_type, frame.width, frame.height, seconds)


def from_folder(folder: Path) -> tuple[list[Workload], list[str]]:
    """One workload for the images below `folder` and one for the videos, and a note on each other file."""
    files: dict[str, dict[str, str]] = {"image": {}, "video": {}}
    notes = []
    for file in files_below(folder):
        name = str(file.relative_to(folder))
        try:
            media = examine(file)
        except ValueError as fault:
            notes.append(f"Skipped {name}: {fault}.")
        else:
            files[media.kind][name] = media.url()
    if not any(files.values()):
        raise ValueError("\n".join([f"there are no usable images or videos in {folder}", *notes]))
    return [_workload(f"folder {kind}s", urls) for kind, urls in files.items() if urls], notes


def _workload(name: str, urls: dict[str, str]) -> Workload:
    files = {file: chat("Describe this.", url) for file, url in urls.items()}
    return Workload(name, lambda _: list(files.values()), files=files)
