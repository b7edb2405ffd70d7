"""A bounded soak of a patched server on a generated model, with a stock server as the oracle.

Sends mixed requests with ever-new image sizes, cancellations and broken media. Exits with 1 on a hang,
on a reply that differs from stock's, or if memory keeps growing.
"""

import argparse
import asyncio
import contextlib
import os
import random
import sys
from collections import Counter
from typing import Any, NamedTuple

os.environ["SGLANG_VL_FASTPATH"] = "off"

import aiohttp
import numpy as np

from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES, Family
from sglang_vl_fastpath.testing.parts import checkpoint
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture
from sglang_vl_fastpath.testing.server import Server, generated_model_env, generated_model_flags

HANG_SECONDS = 180
GROWTH_LIMIT_MIB = 100
# Stock differs from itself by rounding when requests are batched differently.
LOGPROB_LIMIT = 0.07
KINDS = {"image": 50, "images": 14, "video": 10, "both": 4, "text": 6, "broken": 8, "cancelled": 8}
FLAGS = ["--chunked-prefill-size", "512"]  # so that chunks end inside these small items


class Reply(NamedTuple):
    status: int | str
    logprobs: list[list[float]] | None = None


def make_request(family: Family, seed: int) -> tuple[str, dict[str, Any]]:
    rng = random.Random(seed)
    [kind] = rng.choices(list(KINDS), list(KINDS.values()))

    def image() -> bytes:
        size = rng.randint(30, 900), rng.randint(30, 700)
        return encode_image(picture(*size, rng.getrandbits(32)), rng.choice(["JPEG", "JPEG", "PNG"]))

    def video() -> bytes:
        size = 2 * rng.randint(32, 160), 2 * rng.randint(32, 120)
        return mp4_clip(*size, rng.randint(4, 24), fps=4, seed=rng.getrandbits(32))

    count = {"image": 1, "images": rng.randint(2, 7), "both": 1, "cancelled": 1}.get(kind, 0)
    images, videos = (
        [image() for _ in range(count)],
        [video()] if kind in ("video", "both", "cancelled") else [],
    )
    if kind == "broken":
        target, data = rng.choice([(images, image()), (videos, video())])
        target.append(data[: rng.randrange(len(data) // 2)])
    return kind, answers.request(family, images, videos)


async def send(
    session: aiohttp.ClientSession, server: Server, body: dict[str, Any], patience: float
) -> Reply:
    try:
        async with asyncio.timeout(patience), session.post(f"{server.url}/generate", json=body) as reply:
            return Reply(reply.status, answers.logprobs(await reply.json()) if reply.ok else None)
    except TimeoutError:
        return Reply("cancelled" if patience < HANG_SECONDS else "hang")


async def load(
    server: Server, requests: list[tuple[str, Any]], concurrency: int
) -> tuple[list[Reply], list[float]]:
    """The replies, and the server's memory in MiB after every tenth."""
    slots, done = asyncio.Semaphore(concurrency), 0
    memory: list[float] = []

    async def one(number: int, kind: str, body: dict[str, Any]) -> Reply:
        nonlocal done
        async with slots:
            patience = random.Random(number).uniform(0.005, 0.5) if kind == "cancelled" else HANG_SECONDS
            reply = await send(session, server, body, patience)
        if (done := done + 1) % 10 == 0:
            memory.append(sum(p.memory_info().rss for p in server.processes()) / 2**20)
        if done % 100 == 0:
            print(f"{server.setting}: {done} of {len(requests)}, {memory[-1]:.0f} MiB", file=sys.stderr)
        return reply

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        return await asyncio.gather(
            *(one(number, *request) for number, request in enumerate(requests))
        ), memory


def difference(ours: Reply, stock: Reply) -> float:
    if ours.status != stock.status or ours.status == "hang":
        return float("inf")
    return (
        answers.largest_difference(ours.logprobs, stock.logprobs) if ours.logprobs and stock.logprobs else 0.0
    )


def growth(memory: list[float]) -> float:
    """From the third quarter of the run to the fourth; SGLang's caches fill in the first half."""
    *_, third, fourth = np.array_split(memory, 4)
    return float(np.median(fourth) - np.median(third))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_vl")
    parser.add_argument("--setting", default="on")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.requests < 40 or args.concurrency < 1:
        parser.error("needs at least 40 requests and a concurrency of 1")

    with contextlib.ExitStack() as stack:
        servers = [
            Server(
                checkpoint(args.family),
                setting,
                [*generated_model_flags(), *FLAGS],
                env=generated_model_env(args.family),
            )
            for setting in (args.setting, "off")
        ]
        for server in servers:
            stack.callback(server.stop)
            server.start()
        requests = [make_request(FAMILIES[args.family], (args.seed << 32) + n) for n in range(args.requests)]
        patched, stock = (server.wait() for server in servers)
        ours, memory = asyncio.run(load(patched, requests, args.concurrency))
        theirs, stock_memory = asyncio.run(load(stock, requests, args.concurrency))
        used = set().union(*patched.patches("using").values())

    differences = {
        n: difference(ours[n], theirs[n]) for n, (kind, _) in enumerate(requests) if kind != "cancelled"
    }
    wrong = [n for n, found in differences.items() if not found <= LOGPROB_LIMIT]
    print("replies:", dict(Counter(reply.status for reply in ours)))
    print("patches used:", ", ".join(sorted(used)))
    print(f"largest logprob difference: {max(differences.values()):.3g}; hangs and mismatches: {len(wrong)}")
    for n in wrong[:10]:
        print(f"  {requests[n][0]} {n}: {ours[n].status}, stock {theirs[n].status}, off {differences[n]:.3g}")
    print(
        f"memory growth over the last half: {growth(memory):+.0f} MiB (stock {growth(stock_memory):+.0f} MiB)"
    )
    return 1 if wrong or not used or growth(memory) > GROWTH_LIMIT_MIB else 0


if __name__ == "__main__":
    sys.exit(main())
