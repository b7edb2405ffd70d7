"""Asks a server for logprobs, which tell two servers apart where a random model's text would not."""

from collections.abc import Sequence
from typing import Any

from sglang_vl_fastpath.testing.families import Family
from sglang_vl_fastpath.testing.samples import data_url

_WATCHED_TOKENS = list(range(94))  # those that a generated model can produce


def request(family: Family, images: Sequence[bytes] = (), videos: Sequence[bytes] = ()) -> dict[str, Any]:
    """A body for /generate, and the arguments of Engine.generate."""
    return {
        "text": family.prompt(len(images), len(videos)),
        "image_data": [data_url(image) for image in images] or None,
        "video_data": [data_url(video, "video/mp4") for video in videos] or None,
        "sampling_params": {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True},
        "return_logprob": True,
        "token_ids_logprob": _WATCHED_TOKENS,
    }


def logprobs(reply: dict[str, Any]) -> list[list[float]]:
    """For each generated token, the logprobs of all the watched ones."""
    return [[entry[0] for entry in step] for step in reply["meta_info"]["output_token_ids_logprobs"]]


def largest_difference(a: list[list[float]], b: list[list[float]]) -> float:
    """At the first token. Later ones follow different texts once rounding has broken a tie."""
    return max(abs(x - y) for x, y in zip(a[0], b[0], strict=True))
