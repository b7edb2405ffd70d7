"""Finds the files to inspect, and tells an image from a video."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from sglang_vl_fastpath.common.media import Kind

_MOST_BYTES_TO_READ = 64 << 20  # a larger video is left to the decoder, by its path


def find(paths: Sequence[Path], without: Path | None) -> list[Path]:
    """Returns the named files and all in the named folders, but for hidden ones and those in `without`."""
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        for file in sorted(path.rglob("*")):
            is_hidden = any(name.startswith(".") for name in file.relative_to(path).parts)
            is_a_result = without is not None and file.resolve().parent == without.resolve() != path.resolve()
            if file.is_file() and not is_hidden and not is_a_result:
                files.append(file)
    return list(dict.fromkeys(files))


def read(path: Path) -> tuple[Kind, bytes | str]:
    """Returns the file's kind, and what a request would have of it. Raises OSError."""
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    kind = _kind_of(path)
    if kind == "video" and path.stat().st_size > _MOST_BYTES_TO_READ:
        return kind, str(path.resolve())
    content = path.read_bytes()
    if not content:
        raise OSError(0, "it is empty")
    return kind, content


def _kind_of(path: Path) -> Kind:
    try:
        with Image.open(path) as image:
            is_animation = image.format in ("GIF", "WEBP") and getattr(image, "is_animated", False)
            return "video" if is_animation or image.format == "MPEG" else "image"
    except Image.DecompressionBombError:
        return "image"
    except Exception:  # Pillow raises all kinds on a damaged file, whose name then decides
        is_named_so = (mimetypes.guess_type(path)[0] or "").startswith("image/")
        return "image" if is_named_so else "video"
