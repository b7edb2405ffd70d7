"""Decodes the frames that a plan names and resizes them: as a stream on a CPU, or else all at once."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torchvision.transforms.functional import resize

from sglang_vl_fastpath.ops.pixels import allocate
from sglang_vl_fastpath.processor import pixels, upstream
from sglang_vl_fastpath.processor.job import Job
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.video import clips
from sglang_vl_fastpath.processor.video.clips import Clip
from sglang_vl_fastpath.processor.video.in_order import InOrder
from sglang_vl_fastpath.processor.video.stream import Decode, Stream, copy_frame

MOST_FRAMES = 2048  # the most that SGLang samples by default, for any of these models
_MOST_DECODERS = 16
_MOST_PIXELS_A_RESIZE = 16 << 20
_BYTES_A_PIXEL = 15  # three channels, as bytes and then as float32
_DECODER_BYTES_A_PIXEL = 12  # a few frames at their full size
_SEEKING_FAILS = (
    "The video cannot be decoded, since seeking fails for B-frames in this container. "
    "Send it as MP4, or start the server with +frame_order."
)


def is_streamed(job: Job, clip: Clip) -> bool:
    if clip.probe.origin == "list":
        return True
    can_stream = clip.reader is not None and clips.is_torchcodec() and not clip.is_on_the_card
    return can_stream and "video_stream" in job.switches


def within_the_byte_limit(job: Job, clip: Clip, plan: Plan) -> Plan:
    """Stock's limit on decoded bytes counts a whole clip, since it holds all of it. A stream does not."""
    count, frame = len(plan.numbers), 3 * math.prod(plan.sides)
    if clip.probe.origin == "list":
        _check_a_stream(job, clip, plan)
    try:
        upstream.check_decoded_bytes(count * frame if clip.probe.origin == "file" else 0)
    except ValueError:
        if "long_videos" not in job.switches or not is_streamed(job, clip) or count > MOST_FRAMES:
            raise
        _check_a_stream(job, clip, plan)
        return replace(plan, fixes=plan.fixes | {"long_videos"})
    return plan


def _check_a_stream(job: Job, clip: Clip, plan: Plan) -> None:
    count = len(plan.numbers)
    upstream.check_decoded_bytes(min(count, _decoders(clip)) * 3 * math.prod(plan.sides))  # each holds one
    upstream.check_decoded_bytes(count * 3 * math.prod(_streamed_size(job, plan)))


def pixels_to_decode(clip: Clip, plan: Plan) -> int:
    """A file's decoder also goes through the frames between those that are taken."""
    return math.prod(plan.sides) * (clip.probe.length if clip.probe.origin == "file" else len(plan.numbers))


def peak_bytes(job: Job, clip: Clip, plan: Plan) -> int:
    """An estimate of the host's memory that preparing it takes."""
    count, full = len(plan.numbers), math.prod(plan.sides)
    if clip.probe.origin == "file" and not is_streamed(job, clip):
        return _BYTES_A_PIXEL * count * max(full, math.prod(plan.size))
    decoding = _DECODER_BYTES_A_PIXEL * min(count, _MOST_DECODERS) * full
    return decoding + _BYTES_A_PIXEL * count * math.prod(plan.size)


def frames_of(job: Job, clip: Clip, plan: Plan) -> Any:
    """As 8-bit (count, 3, height, width), unless they were given in another form."""
    if clip.probe.origin == "given":
        return clip.frames
    frames = _decoded(job, clip, plan)
    return frames if plan.flip is None else frames.flip(plan.flip)


def _decoded(job: Job, clip: Clip, plan: Plan) -> torch.Tensor:
    try:
        if is_streamed(job, clip):
            job.switches.count(["video_stream"] if clip.reader else ())
            return _streamed(job, clip, plan)
        job.switches.step_aside("video_stream", "the video is not a clip that torchcodec decodes on the CPU")
        return _at_once(job, clip, plan)
    except RuntimeError as error:
        is_off = "frame_order" not in job.switches and clip.reader is not None and clips.has_packets()
        if is_off and clips.is_misread_by_seeking(clip.source):
            raise ValueError(_SEEKING_FAILS) from error
        raise


def _at_once(job: Job, clip: Clip, plan: Plan) -> torch.Tensor:
    """On the device that decodes them."""
    numbers = [number + clip.skipped for number in plan.numbers]
    if clip.reader is None:
        frames = torch.stack([clip.frames[number] for number in numbers])
    elif clip.is_read_in_order:
        frames = InOrder(clip.source, job.raise_if_cancelled)(numbers)
    else:
        frames = _on_a_full_card_too(job, clip.reader, numbers)
    frames = frames.permute(0, 3, 1, 2)
    first = plan.first
    if first is None:
        return frames
    return pixels.retried_on_the_cpu(
        job, str(frames.device), lambda device: resize(frames.to(device), list(first.size), first.filter)
    )


def _on_a_full_card_too(job: Job, reader: Any, numbers: list[int]) -> torch.Tensor:
    try:
        return reader.get_frames_as_tensor(numbers)
    except RuntimeError as error:
        is_full = pixels.is_out_of_memory(error) or "Failed to create" in str(error)
        if not (is_full and job.placement.retries_on_the_cpu and getattr(reader, "decodes_on_cuda", False)):
            raise
    torch.cuda.empty_cache()
    return reader.on_cpu().get_frames_as_tensor(numbers)


def _streamed_size(job: Job, plan: Plan) -> tuple[int, int]:
    """transformers' resize, too, is done frame by frame where it would have run on the CPU."""
    before = plan.first.size if plan.first else plan.sides
    return plan.size if job.placement.is_cpu("video") and pixels.is_plain(job, plan, before) else before


def _streamed(job: Job, clip: Clip, plan: Plan) -> torch.Tensor:
    size, full = _streamed_size(job, plan), math.prod(plan.sides)
    decoders = min(_decoders(clip), len(plan.numbers))
    stream = iter(Stream(_opener(job, clip, decoders), plan.numbers, decoders, 3 * full))
    out = allocate((len(plan.numbers), 3, *size), torch.uint8)
    # Each step of the first resize wakes every OpenMP thread, so more threads get more frames at a time.
    batch = max(min(torch.get_num_threads() // 2, _MOST_PIXELS_A_RESIZE // full), 1) if plan.first else 1
    while some := dict(islice(stream, batch)):
        job.raise_if_cancelled()
        frames = _resized(list(some.values()), plan)
        if frames.shape[2:] != size:
            frames = pixels.resized(frames, plan)
        for position, frame in zip(some, frames.numpy()):
            copy_frame(out.numpy()[position], frame)
    return out


def _resized(frames: list[torch.Tensor], plan: Plan) -> torch.Tensor:
    if plan.first is None:
        return frames[0][None].permute(0, 3, 1, 2)
    planes = np.empty((len(frames), 3, *plan.sides), np.uint8)
    for target, frame in zip(planes, frames):
        copy_frame(target, frame.numpy().transpose(2, 0, 1))
    return resize(torch.from_numpy(planes), list(plan.first.size), plan.first.filter)


def _decoders(clip: Clip) -> int:
    """As many as stock has, so that each decodes the same frames."""
    return 1 if clip.is_read_in_order else min(os.cpu_count() or 8, _MOST_DECODERS)


def _opener(job: Job, clip: Clip, decoders: int) -> Callable[[], Decode]:
    def open_one() -> Decode:
        if clip.reader is None:
            return lambda numbers: torch.stack([clip.frames[number] for number in numbers])
        if clip.is_read_in_order:
            return InOrder(clip.source, job.raise_if_cancelled)
        decoder = clip.reader._decoder  # which, as in stock, serves only if it is the only one
        if decoders > 1:
            decoder = type(decoder)(clip.source, **clip.reader._tc_kwargs)
        return lambda numbers: decoder.get_frames_at([number + clip.skipped for number in numbers]).data

    return open_one
