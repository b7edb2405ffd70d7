"""A bounded soak of a patched server on a generated model.

Sends mixed requests with ever-new image sizes, repeats, cancellations and broken media. Exits with 1 on a
hang, on a reply that differs from the oracle's, if memory or descriptors keep growing, or if the media cache
exceeds its budget or goes unused.

The oracle takes one request at a time, and is flushed before each. It is stock or, since a fix changes
stock's answers, a server with the same fixes and only the exact patches.
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import signal
import sys
from collections import Counter
from typing import NamedTuple

os.environ["SGLANG_VL_FASTPATH"] = "off"

import aiohttp

from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.patcher.settings import switched_off
from sglang_vl_fastpath.testing import answers
from sglang_vl_fastpath.testing.families import FAMILIES
from sglang_vl_fastpath.testing.parts import checkpoint
from sglang_vl_fastpath.testing.server import Server, generated_model_env, generated_model_flags
from soaking import resources
from soaking.resources import Usage
from soaking.small_shm import with_small_shm
from soaking.traffic import Request, Traffic

HANG_SECONDS = 180
GROWTH_LIMIT_MIB = 100
DESCRIPTOR_LIMIT = 8  # a pool's thread that starts late may open a few
# A server differs from itself by rounding when requests are batched differently.
LOGPROB_LIMIT = 0.07
FLAGS = ["--chunked-prefill-size", "512"]  # so that chunks end inside these small items
# On a CPU, torch keeps oneDNN's kernels for each shape that it has seen, up to a limit. Under ever-new sizes
# they grow to a gigabyte, which would hide a leak or pass for one.
SMALL_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
BUDGETS = ("SGLANG_VL_FASTPATH_CACHE_MB", "SGLANG_VL_FASTPATH_EMBEDDING_MB")


class Reply(NamedTuple):
    status: int | str
    logprobs: list[list[float]] | None = None


async def send(session: aiohttp.ClientSession, server: Server, request: Request) -> Reply:
    try:
        async with (
            asyncio.timeout(request.hang_up_after or HANG_SECONDS),
            session.post(f"{server.url}/generate", json=request.body) as reply,
        ):
            return Reply(reply.status, answers.logprobs(await reply.json()) if reply.ok else None)
    except TimeoutError:
        return Reply("cancelled" if request.hang_up_after else "hang")
    except aiohttp.ClientError as error:
        raise server.error(f"the server with {server.setting} broke a connection ({error})") from None


async def watch_cache(server: Server, usage: Usage) -> None:
    while True:
        usage.note_kept(resources.kept_files(server.process.pid))
        await asyncio.sleep(0.05)


async def note_at_rest(server: Server, usage: Usage) -> None:
    """Under load the count follows the requests in flight. Cancelled ones take a moment to end."""
    counts = []
    for _ in range(15):
        await asyncio.sleep(0.2)
        counts.append(resources.open_descriptors(server.processes()))
    usage.descriptors.append(min(counts))
    usage.stranded_segments = resources.segments_in_flight(server.processes())


async def load(server: Server, requests: list[Request], concurrency: int) -> tuple[list[Reply], Usage]:
    slots, done, usage = asyncio.Semaphore(concurrency), 0, Usage()

    async def one(request: Request) -> Reply:
        nonlocal done
        async with slots:
            reply = await send(session, server, request)
        if (done := done + 1) % 10 == 0:
            usage.memory.append(resources.resident_mib(server.processes()))
        if done % 100 == 0:
            print(f"{server.setting}: {done} of {len(requests)}, {usage.memory[-1]:.0f} MiB", file=sys.stderr)
        return reply

    replies: list[Reply] = []
    watcher, middle = asyncio.create_task(watch_cache(server, usage)), len(requests) // 2
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        for half in (requests[:middle], requests[middle:]):
            replies += await asyncio.gather(*map(one, half))
            await note_at_rest(server, usage)
    watcher.cancel()
    return replies, usage


async def one_by_one(server: Server, requests: list[Request]) -> list[Reply]:
    """Returns each request's reply from a server that has nothing else to do, and nothing in its caches."""
    replies = []
    async with aiohttp.ClientSession() as session:
        for request in requests:
            if request.hang_up_after:
                replies.append(Reply("cancelled"))
                continue
            server.post("/flush_cache?timeout=60").raise_for_status()
            replies.append(await send(session, server, request))
    return replies


def difference(ours: Reply, oracle: Reply) -> float:
    if "cancelled" in (ours.status, oracle.status):
        return 0.0
    if ours.status != oracle.status or ours.status == "hang":
        return float("inf")
    return (
        answers.largest_difference(ours.logprobs, oracle.logprobs)
        if ours.logprobs and oracle.logprobs
        else 0.0
    )


def check_replies(requests: list[Request], ours: list[Reply], oracle: list[Reply]) -> list[str]:
    """Prints the figures, and returns the faults."""
    differences = list(map(difference, ours, oracle))
    wrong = [n for n, found in enumerate(differences) if not found <= LOGPROB_LIMIT]
    print("replies:", dict(Counter(reply.status for reply in ours)))
    print(
        "of them, with repeated media:", dict(Counter(r.status for q, r in zip(requests, ours) if q.repeats))
    )
    print(f"largest logprob difference: {max(differences):.3g}; hangs and mismatches: {len(wrong)}")
    return [
        f"{requests[n].kind} {n}: {ours[n].status} against {oracle[n].status}, off by {differences[n]:.3g}"
        for n in wrong[:10]
    ]


def check_usage(ours: Usage, cache_mb: int, used: set[str], expects_cache: bool) -> list[str]:
    """Prints the figures, and returns the faults."""
    print("patches used:", ", ".join(sorted(used)))
    print(f"memory growth in the last half: {ours.memory_growth:+.0f} MiB")
    print(f"descriptors at rest, halfway and at the end: {ours.descriptors}")
    print(f"segments left in flight: {ours.stranded_segments}")
    print(f"kept at most: {ours.most_kept / 2**20:.1f} of {cache_mb} MiB; files evicted: {ours.evictions}")
    faults = {
        "no patch was used": not used,
        "memory keeps growing": ours.memory_growth > GROWTH_LIMIT_MIB,
        "open descriptors keep growing": ours.descriptor_growth > DESCRIPTOR_LIMIT,
        "the media cache exceeded its budget": ours.most_kept > cache_mb * 2**20,
        "media was repeated, and media_cache was never used": expects_cache and "media_cache" not in used,
        "no kept file was seen, so the budget went unchecked": expects_cache and not ours.most_kept,
    }
    return [fault for fault, found in faults.items() if found]


def selects_cache(setting: str) -> bool:
    return "media_cache" in {patch.name for patch in PATCHES} - switched_off(setting, PATCHES).keys()


def oracle_for(setting: str) -> str:
    """Returns the setting of the server whose answers are right for `setting`."""
    off = switched_off(setting, PATCHES)
    fixes = [patch.name for patch in PATCHES if patch.kind == "fix" and patch.name not in off]
    return ",+".join(["exact", *fixes]) if fixes else "off"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_vl")
    parser.add_argument("--setting", default="on", help="without the fixes, the oracle is stock")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--cache-mb", type=int, default=32, help="the budget of each cache; a small one evicts"
    )
    parser.add_argument("--shm-mb", type=int, default=0, help="run with a /dev/shm of its own, of this size")
    args = parser.parse_args()
    if args.requests < 40 or args.concurrency < 1:
        parser.error("needs at least 40 requests and a concurrency of 1")
    if min(args.cache_mb, args.shm_mb) < 0:
        parser.error("a size cannot be negative")
    return args


def soak(args: argparse.Namespace) -> list[str]:
    oracle_setting = oracle_for(args.setting)
    has_cache = selects_cache(args.setting) and args.cache_mb > 0
    budgets = dict.fromkeys(BUDGETS, str(args.cache_mb))
    env = generated_model_env(args.family) | SMALL_KERNEL_CACHES | budgets
    with contextlib.ExitStack() as stack:
        servers = [
            Server(checkpoint(args.family), setting, [*generated_model_flags(), *FLAGS], env=env)
            for setting in (args.setting, oracle_setting)
        ]
        for server in servers:
            stack.callback(server.stop)
            server.start()
        traffic = Traffic(FAMILIES[args.family], args.seed, with_lists="frame_lists" in oracle_setting)
        requests = [traffic.next() for _ in range(args.requests)]
        patched, oracle = (server.wait() for server in servers)
        ours, usage = asyncio.run(load(patched, requests, args.concurrency))
        with contextlib.suppress(OSError):  # a hung server is reported below
            patched.post("/flush_cache", timeout=30)  # so that the oracle has all of /dev/shm too
        theirs = asyncio.run(one_by_one(oracle, requests))
        used = set().union(*patched.patches("using").values())
    print(f"/dev/shm: {shutil.disk_usage(resources.SHM).total / 2**20:,.0f} MiB")
    expects_cache = has_cache and any(request.repeats for request in requests)
    faults = check_replies(requests, ours, theirs)
    return faults + check_usage(usage, args.cache_mb, used, expects_cache)


def main() -> int:
    args = parse_arguments()
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwinding stops the servers
        signal.signal(stop, signal.default_int_handler)
    try:
        if args.shm_mb:
            command = with_small_shm(args.shm_mb, [sys.executable, *sys.argv, "--shm-mb", "0"])
            os.execvp(command[0], command)
        faults = soak(args)
    except (OSError, RuntimeError, ValueError) as error:
        faults = [str(error)]
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
