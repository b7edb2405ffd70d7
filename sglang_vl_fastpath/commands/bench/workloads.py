"""The requests that `serve` sends. Generated media comes twice only within one chat."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from sglang_vl_fastpath.testing.samples import (
    data_url,
    encode_image,
    join_clips,
    mp4_clip,
    picture,
    screenshot,
)

Messages = list[dict[str, Any]]

NEVER_REPEATED = ("image", "many_images", "short_video", "long_video", "text_beside_video", "many_clients")
REPEATED = ("same_video", "same_pages", "agent_screenshots")
GENERATED = (
    *NEVER_REPEATED,
    *REPEATED,
    "steady_images",
    "small_images",
    "agent_window",
    "mixed_chat",
    "screenshots",
    "new_video",
)  # a name's place seeds its media
USUAL = GENERATED[:-1]  # `new_video` needs a server with a setting of its own
NEW_VIDEO_PIXELS = 200_704  # the most of a frame
TOKENS_OF_A_CHAT = 32768  # at most, in any family, for each unit of scale
MANY_CLIENTS = 32
SMALL_SIDES = (224, 768)  # the least and the most pixels
MIXED_SIZES = [(448, 448), (640, 480), (336, 504), (512, 288)] * 4
# Web photos, video stills, a phone's screenshot and a scanned page
EVERYDAY_SIZES = [
    (640, 480),
    (500, 375),
    (1280, 720),
    (427, 640),
    (1920, 1080),
    (1024, 768),
    (750, 1334),
    (876, 1240),
]
_WINDOW, _WINDOW_STEPS = 3, 6  # an agent's screenshots: those that it keeps, and all
_MIXED_CHAT = ("video", "image", "video", "image")
_QUESTIONS = ("Describe this.", "What comes first?", "Which colours are there?", "How does it end?")


class Recorded(Messages):
    """The messages of a user's own request, with its other fields."""

    def __init__(self, messages: Messages, fields: dict[str, Any]) -> None:
        super().__init__(messages)
        self.fields = fields


def fields_of(messages: Messages) -> dict[str, Any]:
    return messages.fields if isinstance(messages, Recorded) else {}


@dataclass
class Workload:
    name: str
    requests: Callable[[int], list[Messages]]  # of a round; round -1 warms up
    with_text_clients: bool = False
    all_at_once: bool = False  # whatever the concurrency
    earlier_turns: Callable[[int], list[Messages]] = lambda _: []  # of a round: sent first, and not measured
    arrivals: Callable[[int], list[float]] | None = None  # in seconds, whatever the server's progress
    files: dict[str, Messages] = field(default_factory=dict)  # the requests, if they are a user's own
    is_a_sequence: bool = False  # all of it is measured, and later requests may meet what earlier ones left

    @property
    def repeats_media(self) -> bool:
        return self.name in REPEATED


def chat(text: str, *urls: str) -> Messages:
    kinds = [url.removeprefix("data:").partition("/")[0] + "_url" for url in urls]
    media = [{"type": kind, kind: {"url": url}} for kind, url in zip(kinds, urls)]
    return [{"role": "user", "content": [*media, {"type": "text", "text": text}]}]


def _image(width: int, height: int, seed: int) -> str:
    return data_url(encode_image(picture(width, height, seed), quality=90))


def _video(width: int, height: int, seconds: int, seed: int, loops: int = 1) -> str:
    """Only the first two seconds are its own, since encoding takes longer than the benchmark."""
    clip = join_clips(mp4_clip(width, height, 60, seed=seed), _rest_of_clip(width, height, 30 * seconds - 60))
    return data_url(join_clips(*[clip] * loops) if loops > 1 else clip, "video/mp4")


_rest_of_clip = functools.cache(mp4_clip)


def _media(name: str, seed: int) -> list[str]:
    if name == "image":
        return [_image(1920, 1080, seed)]
    if name == "screenshots":
        return [data_url(encode_image(screenshot(1920, 1080, seed), "PNG"), "image/png")]
    if name == "small_images":
        width, height = np.random.default_rng(seed).integers(*SMALL_SIDES, size=2, endpoint=True).tolist()
        return [_image(width, height, seed)]
    if name == "many_clients":
        return [_image(1280, 720, seed)]
    if name == "new_video":
        return [_video(1280, 720, 30, seed)]
    if name == "many_images":
        return [_image(*size, 16 * seed + i) for i, size in enumerate(MIXED_SIZES)]
    return [_video(640, 360, 10, seed) if name == "short_video" else _video(1280, 720, 60, seed)]


def _first_seed(name: str, seed: int, round_number: int, count: int) -> int:
    return (seed << 32) + (GENERATED.index(name) << 24) + (round_number + 1) * count


def _agent_turns(seed: int, scale: int) -> list[Messages]:
    count, history, turns = 12 * scale, [], []
    for step in range(count):
        history += chat(f"Step {step + 1}. What next?", _image(1280, 720, count * seed + step))
        turns.append(history.copy())
        history.append({"role": "assistant", "content": "Scroll down."})
    # Replaying a long chat takes quadratic time, and its last turn but one fills the caches as well.
    return turns if scale == 1 else turns[-2:]


def _turns(name: str, seed: int, scale: int) -> list[Messages]:
    if name == "agent_screenshots":
        return _agent_turns(seed, scale)
    if name == "same_video":
        media = [_video(1280, 720, 30, seed, loops=scale)]
    else:
        media = [_image(1240, 876, 8 * scale * seed + page) for page in range(8 * scale)]
    return [chat(question, *media) for question in _QUESTIONS]


def _repeated(name: str, seed: int, concurrency: int, scale: int) -> Workload:
    """One chat for each unit of concurrency."""
    measured = 1 if name == "agent_screenshots" else len(_QUESTIONS) - 1

    @functools.cache
    def requests(round_number: int) -> list[Messages]:
        first = _first_seed(name, seed, round_number, concurrency)
        chats = [_turns(name, number, scale) for number in range(first, first + concurrency)]
        return [messages for turn in zip(*chats) for messages in turn]

    split = -measured * concurrency
    return Workload(name, lambda n: requests(n)[split:], earlier_turns=lambda n: requests(n)[:split])


def _window_turns(seed: int) -> list[Messages]:
    """Once a screenshot is dropped, the prompt starts otherwise, and the prefix cache misses the rest."""
    shots = [_image(1280, 720, _WINDOW_STEPS * seed + step) for step in range(_WINDOW_STEPS)]
    steps = [
        [*chat(f"Step {step + 1}. What next?", shot), {"role": "assistant", "content": "Scroll down."}]
        for step, shot in enumerate(shots)
    ]
    return [[*chain(*steps[max(end - _WINDOW, 0) : end])][:-1] for end in range(1, _WINDOW_STEPS + 1)]


def _mixed_turns(seed: int) -> list[Messages]:
    """Each turn adds an image or a video to all that came before."""
    history, turns = [], []
    for step, kind in enumerate(_MIXED_CHAT):
        own = len(_MIXED_CHAT) * seed + step
        history += chat(
            _QUESTIONS[step], _image(1280, 720, own) if kind == "image" else _video(640, 360, 4, own)
        )
        turns.append(history.copy())
        history.append({"role": "assistant", "content": "I see."})
    return turns


def _sequence(name: str, seed: int, concurrency: int) -> Workload:
    """The chats take turns."""
    turns = _window_turns if name == "agent_window" else _mixed_turns

    @functools.cache
    def requests(round_number: int) -> list[Messages]:
        first = _first_seed(name, seed, round_number, concurrency)
        return [*chain(*zip(*map(turns, range(first, first + concurrency))))]

    return Workload(name, requests, is_a_sequence=True)


def _steady(name: str, seed: int, concurrency: int, rate: float) -> Workload:
    """A Poisson process, with the same arrivals for every side."""
    sizes = EVERYDAY_SIZES * 2 * concurrency

    @functools.cache
    def requests(round_number: int) -> list[Messages]:
        first = _first_seed(name, seed, round_number, len(sizes))
        return [chat("Describe this.", _image(*size, first + n)) for n, size in enumerate(sizes)]

    def arrivals(round_number: int) -> list[float]:
        gaps = np.random.default_rng([seed, round_number]).exponential(1 / rate, len(sizes) - 1)
        return [0.0, *gaps.cumsum()]

    return Workload(name, requests, arrivals=arrivals)


def generated(name: str, seed: int, concurrency: int, scale: int = 1, rate: float = 1) -> Workload:
    if name == "steady_images":
        return _steady(name, seed, concurrency, rate)
    if name in ("agent_window", "mixed_chat"):
        return _sequence(name, seed, concurrency)
    if name in REPEATED:
        return _repeated(name, seed, concurrency, scale)
    count = {
        "image": 6,
        "screenshots": 6,
        "small_images": 16,
        "many_images": 3,
        "short_video": 2,
        "many_clients": MANY_CLIENTS,
    }.get(name, 1) * concurrency

    @functools.cache
    def requests(round_number: int) -> list[Messages]:
        first = _first_seed(name, seed, round_number, count)
        return [chat("Describe this.", *_media(name, number)) for number in range(first, first + count)]

    return Workload(
        name, requests, with_text_clients=name == "text_beside_video", all_at_once=name == "many_clients"
    )
