"""Two questions about each of a user's own files, on both servers."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp
import requests
from tabulate import tabulate

from demos.servers import name, say
from sglang_vl_fastpath.commands.bench import agreement, client, folder, workloads
from sglang_vl_fastpath.commands.bench.folder import MediaFile
from sglang_vl_fastpath.testing.samples import data_url, encode_image, mp4_clip, picture
from sglang_vl_fastpath.testing.server import Server, ServerError

QUESTIONS = ("Describe this.", "Which colours are there?")
_READABLE_ANSWER = 64  # tokens


class Talk(NamedTuple):
    """What one server made of one file."""

    replies: list[client.Streamed]
    passes: float
    fixes: list[str]  # those that acted


def usable(paths: Sequence[Path]) -> list[MediaFile]:
    """The images and videos among `paths` and below them. Each other file gets a line with the cause."""
    files: list[Path] = []
    for path in paths:
        found = folder.files_below(path) if os.path.isdir(path) else [path]
        if not found:
            _skip(path, "the folder has no files")
        files += found
    examined = []
    for file in dict.fromkeys(files):
        try:
            examined.append(folder.examine(file))
        except ValueError as fault:
            _skip(file, str(fault))
    return examined


def show(files: Sequence[MediaFile], servers: Iterator[Server], with_answers: bool) -> int:
    """Returns how many files were served. `servers` gives ours, and then stock."""
    tokens = _READABLE_ANSWER if with_answers else client.OUTPUT_TOKENS
    ours = {}
    for file, outcome in _talks(next(servers), files, tokens):
        if isinstance(outcome, Talk):
            ours[file] = outcome
        else:
            _skip(file.path, outcome)
    waiting = dict(ours)
    try:
        for file, stock in _talks(next(servers), list(ours), tokens) if ours else ():
            _print(file, stock, waiting.pop(file), with_answers)
    except ServerError as error:
        say(str(error))
        for file, talk in waiting.items():
            _print(file, "stock SGLang did not start", talk, with_answers)
    return len(ours)


def _print(file: MediaFile, stock: Talk | str, ours: Talk, with_answers: bool) -> None:
    print("", *describe(file, stock, ours, with_answers), sep="\n", flush=True)


def _skip(path: Path, cause: str) -> None:
    print(f"Skipped {path}: {cause}.", flush=True)


def _talks(server: Server, files: Sequence[MediaFile], tokens: int) -> Iterator[tuple[MediaFile, Talk | str]]:
    """Each file with its talk, or with the reason why there was none."""
    kinds = {file.kind for file in files}
    _warm_up(server, kinds)
    for number, file in enumerate(files, 1):
        say(f"Asking {name(server)} about {file.path} ({number} of {len(files)})")
        try:
            yield file, _talk(server, file.url(), tokens)
        except client.Refused as refusal:
            yield file, f"{name(server)} refused it ({refusal})"
        except (aiohttp.ClientError, requests.RequestException, TimeoutError):
            say(str(server.error(f"{name(server)} stopped answering")))
            yield file, f"{name(server)} stopped answering"
            if number < len(files):
                server.stop()
                _warm_up(server.start().wait(), kinds)
        except OSError as error:  # the file has gone since it was examined
            yield file, f"it cannot be read ({error})"


def _warm_up(server: Server, kinds: set[str]) -> None:
    """So that the first file does not pay for what a server does once."""
    samples = {
        "image": data_url(encode_image(picture(64, 64))),
        "video": data_url(mp4_clip(64, 64, 30), "video/mp4"),
    }
    for kind in kinds:
        with contextlib.suppress(client.Refused):  # a user's flags may forbid it; each file will say so
            client.logprobs(server, workloads.chat(QUESTIONS[0], samples[kind]))


def _talk(server: Server, url: str, tokens: int) -> Talk:
    client.flush_caches(server)  # a copy of an earlier file is a new one too
    passes, before = client.tower_passes(server), server.fixes()
    replies = [asyncio.run(client.streamed(server, workloads.chat(text, url), tokens)) for text in QUESTIONS]
    return Talk(replies, client.tower_passes(server) - passes, sorted(server.fixes() - before))


def describe(file: MediaFile, stock: Talk | str, ours: Talk, with_answers: bool) -> list[str]:
    """`stock` may be the reason why it gave no answer."""
    sides = {"Stock": stock} if isinstance(stock, Talk) else {}
    sides["With the package"] = ours
    rows = [
        ["Prompt tokens", *(f"{talk.replies[0].prompt_tokens:,}" for talk in sides.values())],
        ["Tower passes", *(f"{talk.passes:.3g}" for talk in sides.values())],
        ["TTFT, first question", *(f"{talk.replies[0].ttft:.3f} s" for talk in sides.values())],
        ["TTFT, second question", *(f"{talk.replies[1].ttft:.3f} s" for talk in sides.values())],
    ]
    aligned = ["left", *["right"] * len(sides)]
    lines = tabulate(rows, ["", *sides], "plain", colalign=aligned, disable_numparse=True).splitlines()
    lines.append(_verdict(stock, ours) if isinstance(stock, Talk) else f"Nothing is compared: {stock}.")
    if ours.fixes:
        lines.append(f"Fixes that acted: {', '.join(ours.fixes)}. They correct what the model sees.")
    if with_answers:
        for number, question in enumerate(QUESTIONS):
            lines.append(question)
            lines += [f"  {side}: {talk.replies[number].text!r}" for side, talk in sides.items()]
    return [_heading(file), *(f"  {line}" for line in lines)]


def _heading(file: MediaFile) -> str:
    duration = f", {file.seconds:.1f} s" if file.seconds else ""
    return f"{file.path}: {file.kind}, {file.width}x{file.height}{duration}, {file.size / 1000:,.0f} kB"


def _verdict(stock: Talk, ours: Talk) -> str:
    answers = [[reply.answer for reply in talk.replies] for talk in (stock, ours)]
    agree = [reply.text for reply in stock.replies] == [reply.text for reply in ours.replies]
    return f"The answers {'agree' if agree else 'differ'}: {agreement.in_words(*answers)}."
