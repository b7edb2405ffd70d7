"""The demo's two servers."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_vl_fastpath.testing import probe
from sglang_vl_fastpath.testing.environment import has_gpu
from sglang_vl_fastpath.testing.parts import checkpoint
from sglang_vl_fastpath.testing.server import Server, generated_model_env, generated_model_flags


class Pair(NamedTuple):
    ours: Server
    stock: Server
    is_generated: bool


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def name(server: Server) -> str:
    return "stock SGLang" if server.setting == "off" else "the patched server"


def make(model_path: str | None, family: str, setting: str, sglang_flags: Sequence[str]) -> Pair:
    flags, env = [], {probe.COUNT_FRAMES: "1"}
    if not has_gpu():
        env["TORCHDYNAMO_DISABLE"] = "1"  # compiling would be a third of the time
    if not model_path:
        env |= generated_model_env(family)
        # Some CPUs emulate bfloat16, which would flatter us. A GPU's attention takes no float32.
        flags = generated_model_flags() if has_gpu() else ["--dtype", "float32"]
    model, flags = model_path or checkpoint(family), [*flags, *sglang_flags]
    return Pair(Server(model, setting, flags, env=env), Server(model, "off", flags, env=env), not model_path)


@contextlib.contextmanager
def in_turn(pair: Pair) -> Iterator[Iterator[Server]]:
    """Gives ours and then stock, each once it is ready, and leaves neither behind.

    Ours is first, because it refuses at once the files and models on which stock would spend minutes.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(pair.ours.stop)
        stack.callback(pair.stock.stop)
        yield _ready(pair)


def _ready(pair: Pair) -> Iterator[Server]:
    if pair.is_generated:
        say("Starting stock SGLang and a patched one, with a small random model")
        yield from [server.wait() for server in (pair.ours.start(), pair.stock.start())]
        return
    for server in (pair.ours, pair.stock):  # a real model takes most of a card
        say(f"Starting {name(server)}")
        yield server.start().wait()
        server.stop()
