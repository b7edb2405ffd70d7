"""Workloads from a user's own files, which are checked before any server boots."""

import mimetypes
from pathlib import Path

from PIL import Image

from sglang_vl_fastpath.commands.bench.workloads import Workload, chat
from sglang_vl_fastpath.testing.samples import data_url

mimetypes.add_type("image/webp", ".webp")
mimetypes.add_type("video/x-matroska", ".mkv")
mimetypes.add_type("video/mp2t", ".ts")


def from_folder(folder: Path) -> tuple[list[Workload], list[str]]:
    """One workload for the images below `folder` and one for the videos, and a note on each other file."""
    files: dict[str, dict[str, str]] = {"image": {}, "video": {}}
    notes = []
    for file in sorted(folder.rglob("*")):
        name, media_type = file.relative_to(folder), mimetypes.guess_type(file.name)[0] or ""
        if file.is_dir() or any(part.startswith(".") for part in name.parts):
            continue
        if fault := _fault(file, kind := media_type.partition("/")[0]):
            notes.append(f"Skipped {name}: {fault}.")
        else:
            files[kind][str(name)] = data_url(file.read_bytes(), media_type)
    if not any(files.values()):
        raise ValueError("\n".join([f"there are no usable images or videos in {folder}", *notes]))
    return [_workload(f"folder {kind}s", urls) for kind, urls in files.items() if urls], notes


def _fault(file: Path, kind: str) -> str | None:
    import av  # which SGLang does not bring

    try:
        if kind == "image":
            with Image.open(file) as image:
                image.load()
        elif kind == "video":
            with av.open(str(file)) as clip:
                next(clip.decode(video=0))
        else:
            return "its name is not that of an image or a video"
    except Exception as error:  # each decoder has errors of its own
        return f"it cannot be decoded ({str(error) or type(error).__name__})"
    return None


def _workload(name: str, urls: dict[str, str]) -> Workload:
    files = {file: chat("Describe this.", url) for file, url in urls.items()}
    return Workload(name, lambda _: list(files.values()), files=files)
