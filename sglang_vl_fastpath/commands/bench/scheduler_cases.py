"""Cases of the scheduler's host work."""

import random
from collections.abc import Iterator

import torch

from sglang_vl_fastpath.commands.bench.peers import STOCK, has_sglang
from sglang_vl_fastpath.commands.bench.timing import OURS, Case, Side
from sglang_vl_fastpath.testing import parts, steps


def decode_mrope(device: torch.device) -> Iterator[Case]:
    """One decode step of the same requests as the step before, a quarter of them without media."""
    for size in (1, 64, 128, 256) if has_sglang() else ():
        parts.publish()
        step = steps.decode_step(steps.decoding_requests(size, random.Random(0)), device)
        yield Case("decode_mrope", f"batch {size}", {STOCK: Side(step), OURS: Side(step, "decode_mrope")})


def pad_tokens(device: torch.device) -> Iterator[Case]:
    if not has_sglang():
        return
    from sglang.srt.managers import mm_utils, scheduler  # noqa: F401 (the patch arrives with it)

    for size, item in {
        "qwen2_5_vl, 60 s of 720p": ("VIDEO", 1, 43200),
        "qwen3_vl, 60 s of 720p": ("VIDEO", 60, 180),
        "glm4v, 60 s of 720p": ("VIDEO", 60, 464),
        "one small image": ("IMAGE", 1, 64),
    }.items():

        def pad(prompt: tuple = steps.prompt_to_pad([item])) -> object:
            return mm_utils.pad_mm_tokens(*prompt)

        yield Case("pad_tokens", size, {STOCK: Side(pad), OURS: Side(pad, "pad_tokens")})
