"""Asks a stock and a patched server two questions about one video, and prints a count for each gain."""

import argparse
import asyncio
import contextlib
import os
import re
import signal
import sys
import time
from typing import NamedTuple

os.environ["SGLANG_VL_FASTPATH"] = "off"

from sglang_vl_fastpath.commands.bench import agreement, client, workloads
from sglang_vl_fastpath.testing import probe
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.parts import checkpoint
from sglang_vl_fastpath.testing.server import Server, ServerError, generated_model_env, generated_model_flags

_STALL = 1.0  # seconds
# Compiling would be a third of the time. Some CPUs emulate bfloat16, which would flatter us.
_QUICK, _FLOAT32 = {"TORCHDYNAMO_DISABLE": "1"}, ("--dtype", "float32")


class Turn(NamedTuple):
    answer: agreement.Answer
    seconds: float
    passes: float
    frames: int
    waits: list[float]  # of another client's pings


def _counts(server: Server) -> tuple[float, int]:
    frames = re.findall(probe.FRAMES_MARK.format(r"(\d+)"), server.log())
    return sum(server.tower_passes().values()), sum(map(int, frames))


async def ask(server: Server, messages: workloads.Messages) -> Turn:
    (passes, frames), start = _counts(server), time.perf_counter()
    asking = asyncio.create_task(asyncio.to_thread(client.logprobs, server, messages))
    waits, answer = await asyncio.gather(client.ping_waits(server, asking), asking)
    seconds, now = time.perf_counter() - start, _counts(server)
    return Turn(answer, seconds, now[0] - passes, now[1] - frames, waits)


def lines(stock: list[Turn], ours: list[Turn]) -> list[str]:
    (a, again_a), (b, again_b) = stock, ours
    answers = ({str(n): turn.answer for n, turn in enumerate(side)} for side in (stock, ours))
    same, difference = agreement.compare(*answers)[0].values()
    waits = [[wait for turn in side for wait in turn.waits] for side in (stock, ours)]
    stalls = [sum(wait > _STALL for wait in side) for side in waits]
    return [
        f"One tower pass:    {a.passes:.3g} -> {b.passes:.3g} passes for a 60-second video "
        f"(answered in {a.seconds:.1f} s -> {b.seconds:.1f} s)",
        f"Repeated media:    {again_a.frames} -> {again_b.frames} frames decoded for a second question on it "
        f"({again_a.seconds:.1f} s -> {again_b.seconds:.1f} s)",
        f"A free event loop: {stalls[0]} -> {stalls[1]} waits of over {_STALL:g} s for another client "
        f"(the longest {max(waits[0]):.2f} s -> {max(waits[1]):.2f} s)",
        f"Agreement:         {same} tokens are the same, and logprobs differ by at most {difference:.2g}",
    ]


def compare(family: str) -> list[str]:
    env = generated_model_env(family) | _QUICK | {probe.COUNT_FRAMES: "1"}
    flags = [*generated_model_flags(), *_FLOAT32]
    servers = [Server(checkpoint(family), setting, flags, env=env) for setting in ("off", "on,strict")]
    with contextlib.ExitStack() as stack:
        print(f"Starting stock SGLang and a patched one, with a small random {family}", file=sys.stderr)
        for server in servers:
            stack.callback(server.stop)
            server.start()
        [[first]] = workloads.generated("long_video", 0, 1).requests(0)
        video = first["content"][0]["video_url"]["url"]
        questions = [workloads.chat(text, video) for text in ("Describe this.", "How does it end?")]
        ready = [server.wait() for server in servers]
        print("Asking each of them two questions about a video", file=sys.stderr)
        return lines(*([asyncio.run(ask(server, one)) for one in questions] for server in ready))


def main() -> int:
    parser = argparse.ArgumentParser("tools/demo", description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_vl")
    family = parser.parse_args().family
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwinding stops the servers
        signal.signal(stop, signal.default_int_handler)
    try:
        print("\nStock -> with the package", *compare(family), sep="\n")
    except (ServerError, client.Refused) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print("Passes and frames are the same on any machine. The times are single runs of a tiny model.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
