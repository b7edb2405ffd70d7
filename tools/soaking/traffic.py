"""The soak's requests: new media, media that was sent before, broken files, and clients that hang up."""

import random
from typing import Any, NamedTuple

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import Family
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture

KINDS = {
    "image": 28,
    "images": 8,
    "video": 8,
    "both": 3,
    "text": 4,
    "broken": 6,
    "remix": 28,  # earlier items in a new order, at times with a new one
    "twin": 15,  # the items of the request before, which is still running
}
_CANCELLED_SHARE = 0.1
_RECENT = 12  # about as many items as a small cache still holds


class Item(NamedTuple):
    data: bytes | tuple[bytes, ...]  # a file, or a video's frames
    is_video: bool


class Request(NamedTuple):
    kind: str
    body: dict[str, Any]
    repeats: bool  # whether it holds whole media of an earlier request
    hang_up_after: float | None  # seconds


class Traffic:
    """The same seed gives the same requests."""

    def __init__(self, family: Family, seed: int, with_lists: bool = False) -> None:
        self._with_lists = with_lists  # which stock does not serve
        self._camera = [encode_image(picture(160, 120, number)) for number in range(24)]
        self._family = family
        self._rng = random.Random(seed)
        self._seen: list[Item] = []
        self._last: list[Item] = []

    def next(self) -> Request:
        rng = self._rng
        [kind] = rng.choices(list(KINDS), list(KINDS.values())) if self._seen else ["both"]
        items = self._last = self._items(kind)
        repeats = any(item in self._seen for item in items)
        if kind not in ("broken", "twin"):
            self._seen += [item for item in items if item not in self._seen]
        hang_up_after = rng.uniform(0.005, 0.5) if rng.random() < _CANCELLED_SHARE else None
        return Request(kind, self._body(items), repeats, hang_up_after)

    def _items(self, kind: str) -> list[Item]:
        rng = self._rng
        if kind == "twin":
            return self._last
        if kind == "remix":
            return self._remix()
        if kind == "broken":
            whole = rng.choice([self._image, self._clip])()
            return [whole._replace(data=whole.data[: rng.randrange(len(whole.data) // 2)])]
        images = {"image": 1, "images": rng.randint(2, 7), "both": 1}.get(kind, 0)
        return [self._image() for _ in range(images)] + ([self._video()] if kind in ("video", "both") else [])

    def _remix(self) -> list[Item]:
        rng = self._rng
        pool = self._seen[-_RECENT:] if rng.random() < 0.75 else self._seen
        items = rng.choices(pool, k=rng.randint(1, 4))  # one item may come twice
        if rng.random() < 0.4:
            items.insert(rng.randint(0, len(items)), rng.choice([self._image, self._image, self._video])())
        return items

    def _image(self) -> Item:
        rng = self._rng
        image = picture(rng.randint(30, 900), rng.randint(30, 700), rng.getrandbits(32))
        return Item(encode_image(image, rng.choice(["JPEG", "JPEG", "PNG"])), False)

    def _video(self) -> Item:
        """Returns a clip, or frames of one camera, so that lists overlap."""
        rng = self._rng
        if self._with_lists and rng.random() < 0.3:
            start = rng.randrange(16)
            return Item(tuple(self._camera[start : start + rng.randint(2, 8)]), True)
        return self._clip()

    def _clip(self) -> Item:
        rng = self._rng
        size = 2 * rng.randint(32, 160), 2 * rng.randint(32, 120)
        return Item(mp4_clip(*size, rng.randint(4, 24), fps=4, seed=rng.getrandbits(32)), True)

    def _body(self, items: list[Item]) -> dict[str, Any]:
        family = self._family
        images = [_urls(item) for item in items if not item.is_video]
        videos = [_urls(item) for item in items if item.is_video]
        marks = "".join(family.video_mark if item.is_video else family.image_mark for item in items)
        # An opening of its own keeps the prefix cache from hiding a wrong feature.
        opening = self._rng.choice(["Look", self._rng.getrandbits(32)])
        media = {"image_data": images or None, "video_data": videos or None}
        return answers.request(family) | media | {"text": f"{opening}: {marks} What is this?"}


def _urls(item: Item) -> str | list[str]:
    if isinstance(item.data, tuple):
        return list(map(data_url, item.data))
    return data_url(item.data, "video/mp4" if item.is_video else "image/jpeg")
