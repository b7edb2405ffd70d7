"""A video that arrives as frames. Stock takes only some forms, on some models, and only alone."""

import asyncio
import mimetypes
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import data_urls, image_files, images, reading, upstream
from sglang_vl_fastpath.processor.form import Sides
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.limits import Limits
from sglang_vl_fastpath.processor.plan import STEP, USUAL_RATE, Plan, Probe, as_shown
from sglang_vl_fastpath.processor.video.clips import Clip

_MOST_FRAMES = 768  # as for a file
_CHANNELS = (1, 3)
_UNEQUAL = "All frames of a video must have the same size."
_LOADING = threading.Lock()


def of_a_sequence(url: object) -> list[str] | None:
    return data_urls.jpeg_frames(url, _MOST_FRAMES)


def names_a_file(video: object) -> bool:
    """transformers opens a list of one name as a video."""
    if not (isinstance(video, list | tuple) and len(video) == 1 and isinstance(name := video[0], str)):
        return False
    is_a_frame = name.startswith("data:") or (mimetypes.guess_type(name)[0] or "").startswith("image/")
    return not is_a_frame or name.endswith(".gif")


def suits_stock(job: Job, one: Wanted) -> bool:
    """Whether stock serves these frames rightly, when they are the request's only video."""
    video: Any = one.url
    if not job.family.takes_given_frames or not len(video):
        return False
    if isinstance(video[0], Mapping):  # GLM's own form
        return job.family.has_channels_last
    sides = _sides(video)
    is_long_enough = len(video) >= STEP or not job.rules["video"].form.counts_the_clip
    return sides is not None and is_long_enough and not _bind(job, one.limits, len(video), sides)


def are_alike(videos: Sequence[Any]) -> bool:
    """Whether transformers reads each rightly, although it takes them all to be laid out as the first is."""
    if len(videos) < 2:
        return True
    if not all(isinstance(video, reading.FrameList) and len(video) for video in videos):
        return False
    return (
        len({(type(video), type(video[0]), np.shape(video[0])[:1] in ((1,), (3,))) for video in videos}) == 1
    )


def _bind(job: Job, limits: Limits, frames: int, sides: Sides) -> bool:
    """Whether they change so many frames of this size."""
    least, most = limits.frame_bounds(frames if job.rules["video"].form.counts_the_clip else 1)
    fits = least <= sides[0] * sides[1] <= min(most, limits.share_of_the_total(frames))
    has_a_rate = _rate(limits) != USUAL_RATE and job.family.uses_times
    return not fits or frames > limits.most_frames() or has_a_rate


def _rate(limits: Limits) -> float:
    return limits.sample_fps or limits.fps or USUAL_RATE


def _sides(video: Any) -> Sides | None:
    """None for what is not decoded frames."""
    first = video[0]
    if isinstance(first, Image.Image):
        return (first.height, first.width) if len(first.getbands()) == 3 else None
    if not isinstance(first, np.ndarray | torch.Tensor) or first.ndim != 3:
        return None
    a, b, c = first.shape
    return (b, c) if a in _CHANNELS else (a, b) if c in _CHANNELS else None


async def open_list(job: Job, one: Wanted) -> Clip:
    video: Any = one.url
    if suits_stock(job, one):
        return await job.workers.load(_as_given, video)
    if not 0 < len(video) <= _MOST_FRAMES:
        count = f"more than {_MOST_FRAMES}" if len(video) else "none"
        raise ValueError(f"A video must have 1 to {_MOST_FRAMES} frames, and this one has {count}.")
    frames = Frames(job, one)
    sides, pixel_shape = await job.workers.load(frames.probe)
    shown, fixes = as_shown(sides, pixel_shape), frozenset({"frame_lists"})
    stored = sides if shown != sides else None
    length = len(video) + len(video) % STEP
    return Clip(Probe(length, _rate(one.limits), shown, "list", None, fixes, stored), frames)


async def fetch(job: Job, clip: Clip, plan: Plan) -> None:
    """Gets the bytes of the frames that the plan takes, and leaves most loaders to other requests."""
    numbers, count = sorted(set(plan.numbers)), max(job.workers.loader_count // 4, 1)
    await asyncio.gather(*(job.workers.load(clip.frames.fetch, numbers[at::count]) for at in range(count)))


class Frames:
    """Gives a list's frames by their numbers, and decodes each only when it is asked for."""

    def __init__(self, job: Job, one: Wanted) -> None:
        # On the CPU, as the model makers do. From a GPU they would only be downloaded again.
        self._job = replace(job, placement=job.placement._replace(decodes_jpeg_on_the_card=False))
        self._one, self._sides = one, (0, 0)
        self._given: Any = one.url
        self._fetched: dict[int, object] = {}

    def probe(self) -> tuple[Sides, float]:
        """The first frame's sides, and the shape of its pixels."""
        self.fetch([0])
        with reading.decoding_an_image(self._one):
            found = images.header_of(self._job, self._fetched[0])
        if found is None:
            pixels, picture = _pixels(self._job, self._one, self._fetched[0])
            found = (pixels.shape[0], pixels.shape[1]), picture.pixel_shape
        self._sides = found[0]
        return found

    def fetch(self, numbers: Sequence[int]) -> None:
        """A URL goes through SGLang's loader."""
        for number in numbers:
            self._job.raise_if_cancelled()  # as when another frame was refused
            if number in self._fetched:
                continue
            frame = self._given[min(number, len(self._given) - 1)]  # the last one fills the last time step
            if isinstance(url := getattr(frame, "url", frame), str | bytes):
                with reading.fetching(self._one, url):
                    frame = reading.fetch(self._job.switches, "image", url)
            if not isinstance(frame, bytes | Image.Image | np.ndarray | torch.Tensor):
                raise ValueError(f"A frame must be an image, and this one is a {type(frame).__name__}.")
            if isinstance(frame, Image.Image):
                with reading.decoding_an_image(self._one), _LOADING:
                    frame.load()  # one object may stand for several frames, which threads then share
            self._fetched[number] = frame

    def __getitem__(self, number: int) -> torch.Tensor:
        frame = self._fetched[number]
        file = image_files.opened(frame) if isinstance(frame, bytes) else None
        if file and file.format != "TIFF" and sorted(file.size) != sorted(self._sides):
            raise ValueError(_UNEQUAL)  # before a larger one is decoded
        pixels, picture = _pixels(self._job, self._one, frame)
        if pixels.shape[:2] != self._sides:
            raise ValueError(_UNEQUAL)
        self._job.switches.count(picture.fixes)
        return pixels


def _as_given(video: Any) -> Clip:
    rate = 0.0
    if isinstance(video[0], Mapping):
        video, metadata = load(upstream.GlmModule).preprocess_video_frames_sync(video)
        rate = metadata["fps"]
        if not rate:
            raise ValueError("The frames of a video need timestamps that rise.")
    sides = _sides(video)
    if sides is None:
        raise ValueError("A frame must be an RGB image.")
    return Clip(Probe(len(video), rate, sides, "given"), video)


def _pixels(job: Job, one: Wanted, frame: object) -> tuple[torch.Tensor, images.Picture]:
    """As (height, width, 3)."""
    with reading.decoding_an_image(one):
        picture = images.decode(job, frame)
    found = picture.pixels
    pixels = torch.as_tensor(np.array(found) if isinstance(found, Image.Image) else found).cpu()
    if pixels.dim() != 3 or pixels.dtype != torch.uint8 or 3 not in (pixels.shape[0], pixels.shape[2]):
        raise ValueError(
            f"A frame must be 8-bit RGB, and this one is {list(pixels.shape)} of {pixels.dtype}."
        )
    is_decoded_to_planes = isinstance(frame, bytes) and isinstance(found, torch.Tensor)
    pixels = pixels if pixels.shape[2] == 3 and not is_decoded_to_planes else pixels.permute(1, 2, 0)
    return pixels, picture
