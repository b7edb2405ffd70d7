"""Sends one round of a workload to a server, through SGLang's own benchmark client, and sums it up."""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import json
import re
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from sglang_vl_fastpath.commands.bench import memory
from sglang_vl_fastpath.commands.bench.agreement import Answer
from sglang_vl_fastpath.commands.bench.running import RunningServer
from sglang_vl_fastpath.commands.bench.workloads import Messages, Workload, chat, fields_of
from sglang_vl_fastpath.testing.server import Server as OwnServer

OUTPUT_TOKENS = 8
_LONG_ANSWER = 128  # at a request rate, so that new prompts arrive while others decode
_TEXT_INTERVAL = 0.1
_PING_INTERVAL = 0.02
_LONGEST_WAIT = 3600  # seconds, for one answer
_ASK_FOR_CACHED_TOKENS = {"return_cached_tokens_details": True, "stream_options": {"include_usage": True}}

Server = OwnServer | RunningServer
Metrics = dict[tuple[str, str], float]  # (metric, unit) -> value


class Refused(Exception):
    """The server answered one request with an error."""


class Streamed(NamedTuple):
    ttft: float  # seconds
    prompt_tokens: int
    text: str
    answer: Answer


@functools.cache
def _sglang_client() -> Any:
    options = Namespace(
        disable_stream=False, disable_ignore_eos=False, print_requests=False, cache_report=True, header=None
    )
    if importlib.util.find_spec("sglang.benchmark.traffic_requests"):  # from 1.0 on
        client = importlib.import_module("sglang.benchmark.traffic_requests")
        return client.async_request_openai_chat_completions, functools.partial(
            client.RequestFuncInput, args=options
        )
    client = importlib.import_module("sglang.benchmark.serving")
    client.set_global_args(options)
    return client.async_request_openai_chat_completions, client.RequestFuncInput


def _fields(server: Server, messages: Messages) -> dict[str, Any]:
    """A replayed request's own salt still keeps it apart from the others."""
    fields = dict(fields_of(messages))
    if isinstance(server, RunningServer) and server.salt:
        fields["cache_salt"] = f"{fields.get('cache_salt') or ''}{server.salt}"
    return fields


async def _send(server: Server, messages: Messages, tokens: int, extra: dict[str, Any] | None = None) -> Any:
    send, request = _sglang_client()
    url = f"{server.url}/v1/chat/completions"
    # SGLang's client starts its clock, serialises the body, and only then first yields to the loop.
    yielded: list[float] = []
    asyncio.get_running_loop().call_soon(lambda: yielded.append(time.perf_counter()))
    reply = await send(
        request(messages, url, 0, tokens, "default", "", None, _fields(server, messages) | (extra or {}))
    )
    if not reply.success:
        raise server.error(f"a request failed ({reply.error.strip()[-400:]})")
    serialising = max(yielded[0] - reply.start_time, 0)
    reply.ttft = (reply.ttft or reply.latency) - serialising  # a tool call has no text
    reply.latency -= serialising
    return reply


async def _send_all(
    server: Server, requests: list[Messages], concurrency: int, extra: dict[str, Any] | None = None
) -> list[Any]:
    slots = asyncio.Semaphore(concurrency)

    async def send(messages: Messages) -> Any:
        async with slots:
            return await _send(server, messages, OUTPUT_TOKENS, extra)

    return await asyncio.gather(*map(send, requests))


async def _send_on_time(server: Server, requests: list[Messages], arrivals: list[float]) -> list[Any]:
    async def send(messages: Messages, delay: float) -> Any:
        await asyncio.sleep(delay)
        return await _send(server, messages, _LONG_ANSWER)

    return await asyncio.gather(*map(send, requests, arrivals))


async def _text_clients(server: Server, until: asyncio.Future[Any], window: float) -> list[float]:
    """New clients arrive at a steady rate; clients that waited for each reply would hide a stall.

    They keep arriving for `window` seconds, so that a side which finishes its video sooner is not judged
    by its busy part alone.
    """
    end = time.perf_counter() + window
    sent: list[asyncio.Task[Any]] = []
    while not until.done() or time.perf_counter() < end:
        sent.append(asyncio.create_task(_send(server, chat(f"{len(sent)}: hello"), 1)))
        await asyncio.sleep(_TEXT_INTERVAL)
    return [reply.ttft for reply in await asyncio.gather(*sent)]


async def ping_waits(server: Server, until: asyncio.Future[Any]) -> list[float]:
    """Of a client that needs the HTTP process and not the model."""
    waits = []
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(None)) as session:
        while not until.done():
            start = time.perf_counter()
            try:
                async with session.get(f"{server.url}/ping") as reply:
                    await reply.read()
            except aiohttp.ClientError as error:
                raise server.error(f"a ping failed ({error})") from None
            waits.append(time.perf_counter() - start)
            await asyncio.wait([until], timeout=_PING_INTERVAL)
    return waits


async def _beside_text(server: Server, requests: list[Messages], concurrency: int, window: float) -> Metrics:
    media = asyncio.create_task(_send_all(server, requests, concurrency))
    text, waits, replies = await asyncio.gather(
        _text_clients(server, media, window), ping_waits(server, media), media
    )
    return _spread("text TTFT", text) | {
        ("longest wait for the HTTP process", "ms"): 1e3 * max(waits, default=0),
        ("TTFT median", "ms"): 1e3 * float(np.median([reply.ttft for reply in replies])),
    }


async def _later_turns(server: Server, requests: list[Messages], concurrency: int) -> Metrics:
    replies = await _send_all(server, requests, concurrency, _ASK_FOR_CACHED_TOKENS)
    cached, tokens = sum(reply.cached_tokens for reply in replies), sum(reply.prompt_len for reply in replies)
    return _spread("TTFT", [reply.ttft for reply in replies]) | {
        ("prompt tokens from the prefix cache", "%"): 100 * (cached / tokens),
        ("prefilled tokens", "count"): tokens - cached,
    }


async def _first_turns(sending: Awaitable[list[Any]]) -> Metrics:
    start = time.perf_counter()
    replies = await sending
    seconds = time.perf_counter() - start
    return _spread("TTFT", [reply.ttft for reply in replies]) | {
        ("TPOT", "ms"): 1e3
        * float(np.mean([(r.latency - r.ttft) / max(r.output_len - 1, 1) for r in replies])),
        ("ITL", "ms"): 1e3 * float(np.median([gap for reply in replies for gap in reply.itl] or [0])),
        ("requests", "per s"): len(replies) / seconds,
        ("output tokens", "per s"): sum(reply.output_len for reply in replies) / seconds,
    }


def _spread(name: str, seconds: list[float]) -> Metrics:
    values = {"mean": np.mean(seconds), "median": np.median(seconds), "P99": np.percentile(seconds, 99)}
    return {(f"{name} {label}", "ms"): 1e3 * float(value) for label, value in values.items()}


def flush_caches(server: Server) -> None:
    """Empty the prefix, embedding and preprocessing caches, which SGLang refuses while a request runs."""
    if isinstance(server, RunningServer):
        return server.forget()
    for _ in range(100):
        if (reply := server.post("/flush_cache")).ok:
            return
        time.sleep(0.1)
    raise server.error(f"the caches could not be flushed (status {reply.status_code})")


def tower_passes(server: Server) -> float:
    """The ranks of one tensor-parallel group make the same passes, so they count once."""
    if isinstance(server, RunningServer):
        return server.passes() or 0
    group = re.findall(r"\btp_size\W+(\d+)", server.log())
    return sum(server.tower_passes().values()) / int(group[0] if group else 1)


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads. This is Linux's `clock_getcpuclockid`; /proc counts in ticks of 10 ms."""
    return time.clock_gettime((~pid << 3) | 2)


def start_round(server: Server, workload: Workload, number: int, concurrency: int) -> None:
    """Leave in the server's caches what the round's earlier turns put there, and nothing else."""
    flush_caches(server)
    asyncio.run(_send_all(server, workload.earlier_turns(number), concurrency))


def run_round(
    server: Server, workload: Workload, number: int, concurrency: int, window: float = 0
) -> Metrics:
    requests = workload.requests(number)
    concurrency = len(requests) if workload.all_at_once else concurrency
    start_round(server, workload, number, concurrency)
    before = tower_passes(server)
    with _watching(server, 0 if workload.with_text_clients else len(requests)) as of_the_process:
        if workload.with_text_clients:
            sending = _beside_text(server, requests, concurrency, window)
        elif workload.repeats_media or workload.is_a_sequence:
            sending = _later_turns(server, requests, concurrency)
        elif workload.arrivals:
            sending = _first_turns(_send_on_time(server, requests, workload.arrivals(number)))
        else:
            sending = _first_turns(_send_all(server, requests, concurrency))
        metrics = asyncio.run(sending)
    so_far = tower_passes(server)  # none are seen if SGLANG_PLUGINS leaves the probe out
    passes = so_far - before
    if so_far and workload.is_a_sequence:
        metrics["tower passes", "count"] = passes
    elif passes and not workload.repeats_media:
        items = sum(len(messages[0]["content"]) - 1 for messages in requests)
        metrics["tower passes per item", "count"] = passes / items
    return metrics | of_the_process


@contextlib.contextmanager
def _watching(server: Server, requests: int) -> Iterator[Metrics]:
    """The HTTP process, if it is ours. `requests` is 0 where their number differs between the sides."""
    metrics: Metrics = {}
    if isinstance(server, RunningServer):
        yield metrics
        return
    before, cpu = memory.restart_peak(pid := server.process.pid), cpu_seconds(pid)
    yield metrics
    if requests:
        metrics["HTTP process CPU time a request", "ms"] = 1e3 * (cpu_seconds(pid) - cpu) / requests
    metrics["HTTP process peak memory", "MiB"] = memory.peak(pid)
    metrics["HTTP process rise in memory", "MiB"] = memory.peak(pid) - before


def _greedy(server: Server, messages: Messages, tokens: int) -> dict[str, Any]:
    body = {"model": "default", "messages": messages, "max_tokens": tokens, "temperature": 0}
    return body | _fields(server, messages) | {"logprobs": True, "top_logprobs": 5}


def _steps(choice: dict[str, Any]) -> Answer:
    steps = (choice.get("logprobs") or {}).get("content") or []
    return [(step["token"], [top["logprob"] for top in step["top_logprobs"]]) for step in steps]


def _refusal(body: str) -> Refused:
    """With the server's own words, where they are in OpenAI's format or in SGLang's."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        found = json.loads(body)
        body = found.get("error", found)["message"]
    return Refused(" ".join(body.split())[:400])


def logprobs(server: Server, messages: Messages) -> Answer:
    """The greedy answer, with the logprobs that SGLang's client does not keep."""
    body = _greedy(server, messages, OUTPUT_TOKENS) | {"ignore_eos": True}
    reply = server.post("/v1/chat/completions", body, timeout=_LONGEST_WAIT)
    if not reply.ok:
        raise _refusal(reply.text)
    return _steps(reply.json()["choices"][0])


async def streamed(server: Server, messages: Messages, tokens: int = OUTPUT_TOKENS) -> Streamed:
    """One request that is both timed and compared, for media that is too costly to send twice."""
    body = _greedy(server, messages, tokens) | {"stream": True, "stream_options": {"include_usage": True}}
    data = aiohttp.JsonPayload(body)  # which serialises it before the clock starts
    ttft, prompt_tokens, text, answer = 0.0, 0, "", []
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_LONGEST_WAIT)) as session:
        start = time.perf_counter()
        async with session.post(f"{server.url}/v1/chat/completions", data=data) as reply:
            async for event in _events(reply):
                for choice in event["choices"]:
                    ttft = ttft or time.perf_counter() - start
                    text += choice["delta"].get("reasoning_content") or choice["delta"].get("content") or ""
                    answer += _steps(choice)
                prompt_tokens = (event.get("usage") or {}).get("prompt_tokens", prompt_tokens)
    return Streamed(ttft, prompt_tokens, text, answer)


async def _events(reply: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    if not reply.ok:
        raise _refusal(await reply.text())
    async for line in reply.content:
        if line.startswith(b"data: {"):
            data = line.decode().removeprefix("data: ")
            event = json.loads(data)
            if "error" in event:  # the scheduler's refusals come after the status
                raise _refusal(data)
            yield event
