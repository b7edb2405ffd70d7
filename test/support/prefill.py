"""Requests as a scheduler holds them, and their way through SGLang's real embedding code."""

import asyncio
import contextlib
import copy
import functools
import importlib.metadata

from sglang_vl_fastpath.scheduler.embedding.carry_over import ATTRIBUTE as HELD
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.samples import encode_image, mp4_clip, picture

EVERYTHING = 1 << 40
# The towers whose attention spans a whole video
SPANNING = {"qwen2_5_vl"} if importlib.metadata.version("sglang").startswith("0.") else set()
clip = functools.cache(mp4_clip)  # x264 need not give the same bytes twice
SMALL = {"size": {"shortest_edge": 3136, "longest_edge": 40000}}


@functools.cache
def prepared(family, setting="off"):
    """The model, and requests that an HTTP process with this setting has sent."""
    parts.start_ranks()
    images = [
        encode_image(picture(*size, seed=seed)) for seed, size in enumerate([(128, 96), (96, 160), (128, 96)])
    ]
    clips = [clip(96, 64, frames, fps=2, seed=frames) for frames in (8, 6, 24)]
    media = {
        "image": (images[:1], []),
        "images": (images, []),
        "video": ([], clips[:1]),
        "videos": ([], clips[:2]),
        "both": (images[1:], clips[1:2]),
        "other videos": ([], [clips[0], clip(96, 64, 6, fps=2, seed=1)]),
        "long": ([], clips[2:]),
        "two sizes": ([], [clips[0], clip(160, 128, 6, fps=2)]),
    }
    config = {"image": SMALL, "video": {} if family == "glm4v" else {"min_pixels": 3136}}
    with (
        parts.setting(setting),
        contextlib.closing(parts.Processor(family, mm_process_config=config)) as processor,
    ):
        requests = {}
        for name, files in media.items():
            prompt = processor.family.prompt(*map(len, files))
            requests[name] = path.deliver(processor, asyncio.run(processor.process(prompt, *files)))
        return path.build_model(processor) if setting == "off" else None, requests


def fresh(family, name, setting="off"):
    ids, inputs = prepared(family, setting)[1][name]
    inputs = copy.copy(inputs)
    inputs.mm_items = [copy.copy(item) for item in inputs.mm_items]
    return ids, inputs


def held(*requests):
    items = [item for _, inputs in requests for item in inputs.mm_items]
    return [rows.pieces for item in items for rows in vars(item).get(HELD, {}).values() if rows]


def batches(requests, size):
    """As SGLang fills them: one request after the other, the last one cut where the batch is full."""
    batch, room = [], size
    for ids, inputs in requests:
        start = 0
        while start < len(ids):
            stop = min(start + room, len(ids))
            batch.append((ids, inputs, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield batch
                batch, room = [], size
    yield from [batch] if batch else []
