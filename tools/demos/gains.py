"""Two questions about one generated video, and a count for each of the package's three gains."""

import asyncio
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from demos.servers import name, say
from sglang_vl_fastpath.commands.bench import agreement, client, workloads
from sglang_vl_fastpath.testing import probe
from sglang_vl_fastpath.testing.server import Server

_STALL = 1.0  # seconds


class Turn(NamedTuple):
    answer: agreement.Answer
    seconds: float
    passes: float
    frames: int
    waits: list[float]  # of another client's pings


def _counts(server: Server) -> tuple[float, int]:
    frames = re.findall(probe.FRAMES_MARK.format(r"(\d+)"), server.log())
    return client.tower_passes(server), sum(map(int, frames))


async def _ask(server: Server, messages: workloads.Messages) -> Turn:
    (passes, frames), start = _counts(server), time.perf_counter()
    asking = asyncio.create_task(client.streamed(server, messages))
    waits, reply = await asyncio.gather(client.ping_waits(server, asking), asking)
    seconds, now = time.perf_counter() - start, _counts(server)
    return Turn(reply.answer, seconds, now[0] - passes, now[1] - frames, waits)


def _lines(stock: list[Turn], ours: list[Turn]) -> list[str]:
    (a, again_a), (b, again_b) = stock, ours
    waits = [[wait for turn in side for wait in turn.waits] for side in (stock, ours)]
    stalls = [sum(wait > _STALL for wait in side) for side in waits]
    return [
        f"One tower pass:    {a.passes:.3g} -> {b.passes:.3g} passes for a 60-second video "
        f"(answered in {a.seconds:.1f} s -> {b.seconds:.1f} s)",
        f"Repeated media:    {again_a.frames} -> {again_b.frames} frames decoded for a second question on it "
        f"({again_a.seconds:.1f} s -> {again_b.seconds:.1f} s)",
        f"A free event loop: {stalls[0]} -> {stalls[1]} waits of over {_STALL:g} s for another client "
        f"(the longest {max(waits[0]):.2f} s -> {max(waits[1]):.2f} s)",
        f"Agreement:         {agreement.in_words([a.answer, again_a.answer], [b.answer, again_b.answer])}",
    ]


def show(servers: Iterable[Server]) -> None:
    """`servers` gives ours, and then stock."""
    [[first]] = workloads.generated("long_video", 0, 1).requests(0)
    video = first["content"][0]["video_url"]["url"]
    questions = [workloads.chat(text, video) for text in ("Describe this.", "How does it end?")]

    def talk(server: Server) -> list[Turn]:
        say(f"Asking {name(server)} two questions about a video")
        return [asyncio.run(_ask(server, question)) for question in questions]

    ours, stock = map(talk, servers)
    print("\nStock -> with the package", *_lines(stock, ours), sep="\n")
