"""The requests that `serve` sends. No two generated ones hold the same media, so no cache can answer them."""

import functools
import mimetypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_vl_fastpath.testing.samples import data_url, encode_image, join_clips, mp4_clip, picture

Messages = list[dict[str, Any]]

GENERATED = ("image", "many_images", "short_video", "long_video", "text_beside_video", "many_clients")
MANY_CLIENTS = 32
MIXED_SIZES = [(448, 448), (640, 480), (336, 504), (512, 288)] * 4


@dataclass
class Workload:
    name: str
    requests: Callable[[int], list[Messages]]  # of a round; round -1 warms up
    with_text_clients: bool = False
    all_at_once: bool = False  # whatever the concurrency


def chat(text: str, *urls: str) -> Messages:
    kinds = [url.removeprefix("data:").partition("/")[0] + "_url" for url in urls]
    media = [{"type": kind, kind: {"url": url}} for kind, url in zip(kinds, urls)]
    return [{"role": "user", "content": [*media, {"type": "text", "text": text}]}]


def _image(width: int, height: int, seed: int) -> str:
    return data_url(encode_image(picture(width, height, seed), quality=90))


def _video(width: int, height: int, seconds: int, seed: int) -> str:
    """Only the first two seconds are its own, since encoding takes longer than the benchmark."""
    clip = join_clips(mp4_clip(width, height, 60, seed=seed), _rest_of_clip(width, height, 30 * seconds - 60))
    return data_url(clip, "video/mp4")


_rest_of_clip = functools.cache(mp4_clip)


def _media(name: str, seed: int) -> list[str]:
    if name == "image":
        return [_image(1920, 1080, seed)]
    if name == "many_clients":
        return [_image(1280, 720, seed)]
    if name == "many_images":
        return [_image(*size, 16 * seed + i) for i, size in enumerate(MIXED_SIZES)]
    return [_video(640, 360, 10, seed) if name == "short_video" else _video(1280, 720, 60, seed)]


def generated(name: str, seed: int, concurrency: int) -> Workload:
    count = {"image": 6, "many_images": 3, "short_video": 2, "many_clients": MANY_CLIENTS}.get(
        name, 1
    ) * concurrency

    @functools.cache
    def requests(round_number: int) -> list[Messages]:
        first = (seed << 32) + (GENERATED.index(name) << 24) + (round_number + 1) * count
        return [chat("Describe this.", *_media(name, number)) for number in range(first, first + count)]

    return Workload(
        name, requests, with_text_clients=name == "text_beside_video", all_at_once=name == "many_clients"
    )


def from_folder(folder: Path) -> Workload:
    """One request for each image or video below `folder`."""
    mimetypes.add_type("image/webp", ".webp")
    mimetypes.add_type("video/x-matroska", ".mkv")
    requests = []
    for file in sorted(folder.rglob("*")):
        kind = mimetypes.guess_type(file.name)[0] or ""
        if file.is_file() and not file.name.startswith(".") and kind.startswith(("image/", "video/")):
            requests.append(chat("Describe this.", data_url(file.read_bytes(), kind)))
    if not requests:
        raise ValueError(f"there are no images or videos in {folder}")
    return Workload("folder", lambda _: requests)
