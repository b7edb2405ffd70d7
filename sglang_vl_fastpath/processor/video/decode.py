"""Decodes the frames that a plan names and resizes them: as a stream on a CPU, or else all at once."""

import math
import os
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torchvision.transforms.functional import resize

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.ops.pixels import allocate
from sglang_vl_fastpath.processor import patchify
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.models.sizing import MOST_FRAMES
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.types import FrameList, PlannedItem
from sglang_vl_fastpath.processor.validation.errors import naming_decoder_errors
from sglang_vl_fastpath.processor.video import packets
from sglang_vl_fastpath.processor.video.frames import ListedFrames
from sglang_vl_fastpath.processor.video.probe import VideoHandle, can_read_packets, has_torchcodec
from sglang_vl_fastpath.processor.video.sequential import SequentialDecoder
from sglang_vl_fastpath.processor.video.stream import DecodeFrames, Stream, copy_frame
from sglang_vl_fastpath.processor.workers.stopwatch import Stopwatch

_MOST_DECODERS = 16
_MOST_PIXELS_A_RESIZE = 16 << 20
_BYTES_A_PIXEL = 15  # three channels, as bytes and then as float32
_DECODER_BYTES_A_PIXEL = 12  # a decoder holds a few frames at their full size
_SEEKING_FAILS = (
    "The video cannot be decoded, since seeking fails for B-frames in this container. "
    "Send it as MP4, or start the server with +frame_order."
)


# What decoding will cost


def check_decoded_bytes(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> Plan:
    """Applies SGLang's limit on decoded bytes, and returns the plan with `long_videos` if only that fix lets
    it pass.

    Stock counts the whole clip at its full size, since it holds all of it. A stream does not.
    """
    count = len(plan.frame_indices)
    if handle.probe.origin == "list":
        _check_streamed_bytes(ctx, handle, plan)
    if handle.probe.origin != "file":
        return plan
    try:
        upstream.check_decoded_bytes(count * 3 * math.prod(plan.source_hw))
    except ValueError:
        if "long_videos" not in ctx.switches or not _is_streamed(ctx, handle) or count > MOST_FRAMES:
            raise
        _check_streamed_bytes(ctx, handle, plan)
        return replace(plan, fixes=plan.fixes | {"long_videos"})
    return plan


def _check_streamed_bytes(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> None:
    upstream.check_decoded_bytes(_num_decoders(handle, plan) * 3 * math.prod(plan.source_hw))
    upstream.check_decoded_bytes(len(plan.frame_indices) * 3 * math.prod(_streamed_hw(ctx, plan)))


def peak_bytes(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> int:
    """Returns an estimate of the host memory that preparing the video takes."""
    count = len(plan.frame_indices)
    source_pixels = math.prod(plan.source_hw)
    if handle.probe.origin == "file" and not _is_streamed(ctx, handle):
        return _BYTES_A_PIXEL * count * max(source_pixels, math.prod(plan.size_hw))
    decoders_bytes = _DECODER_BYTES_A_PIXEL * min(count, _MOST_DECODERS) * source_pixels
    return decoders_bytes + _BYTES_A_PIXEL * count * math.prod(plan.size_hw)


def pixels_to_decode(handle: VideoHandle, plan: Plan) -> int:
    """Returns a measure of the work. A file's decoder also goes through the frames that are not taken."""
    indices = plan.frame_indices
    count = max(indices) - min(indices) + 1 if handle.probe.origin == "file" else len(indices)
    return count * math.prod(plan.source_hw)


# Decoding


def decode_item(ctx: RequestContext, item: PlannedItem[VideoHandle]) -> PlannedItem[FrameList]:
    """Returns the item with its frames in place of its handle, as 8-bit (count, 3, height, width)."""
    ctx.raise_if_cancelled()
    with Stopwatch("video") as watch:
        frames = item.handle.ready_frames
        if frames is None:
            frames = _decode_frames(ctx, item.handle, item.plan)
    plan = item.plan
    if isinstance(item.handle.frames, ListedFrames):
        plan = replace(plan, fixes=plan.fixes | item.handle.frames.fixes)
    return PlannedItem(item.media, item.key, plan, frames, item.matches_digest, item.cost + watch.seconds)


def _decode_frames(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> torch.Tensor:
    try:
        if _is_streamed(ctx, handle):
            frames = _decode_as_a_stream(ctx, handle, plan)
        else:
            ctx.switches.count_fallback(
                "video_stream", "the video is not a clip that torchcodec decodes on the CPU"
            )
            frames = _decode_at_once(ctx, handle, plan)
    except RuntimeError as error:
        lacks_the_fix = (
            "frame_order" not in ctx.switches and handle.decoder is not None and can_read_packets()
        )
        if lacks_the_fix and packets.is_misread_by_seeking(packets.PacketIndex(handle.file)):
            raise ValueError(_SEEKING_FAILS) from error
        raise
    return frames if plan.flip_axis is None else frames.flip(plan.flip_axis)


def _is_streamed(ctx: RequestContext, handle: VideoHandle) -> bool:
    if handle.probe.origin == "list":
        return True
    can_stream = handle.decoder is not None and has_torchcodec() and not handle.is_on_gpu
    return can_stream and "video_stream" in ctx.switches


def _decode_at_once(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> torch.Tensor:
    """Returns the frames after the plan's `pre_resize`, on the device that decodes them."""
    with naming_decoder_errors():
        if handle.decoder is None or handle.is_sequential:
            frames = _open_decoder(ctx, handle, plan, is_only_decoder=True)(list(plan.frame_indices))
        else:
            indices = [index + handle.skipped_packets for index in plan.frame_indices]
            frames = _decode_with_sglang(ctx, handle.decoder, indices)
    planes = frames.permute(0, 3, 1, 2)
    if plan.pre_resize is None:
        return planes
    size_hw, resize_filter = plan.pre_resize
    return patchify.with_cpu_retry(
        ctx, str(planes.device), lambda device: resize(planes.to(device), list(size_hw), resize_filter)
    )


def _decode_with_sglang(
    ctx: RequestContext, decoder: upstream.VideoDecoder, indices: list[int]
) -> torch.Tensor:
    """Returns the frames from SGLang's decoder.

    If the GPU is full, it retries on the CPU where SGLang would.
    """
    try:
        return decoder.get_frames_as_tensor(indices)
    except RuntimeError as error:
        is_full = patchify.is_out_of_memory(error) or "Failed to create" in str(error)
        if not (is_full and ctx.placement.retries_on_cpu and getattr(decoder, "decodes_on_cuda", False)):
            raise
    torch.cuda.empty_cache()
    return decoder.on_cpu().get_frames_as_tensor(indices)  # type: ignore[attr-defined]  # SGLang 1.0 has it


def _streamed_hw(ctx: RequestContext, plan: Plan) -> SizeHW:
    """Returns the size at which a stream leaves the frames.

    Where it can, it makes transformers' resize too.
    """
    size_hw = plan.pre_resize.size_hw if plan.pre_resize else plan.source_hw
    if ctx.placement.resizes_on_cpu("video") and patchify.resizes_as_planned(ctx, plan, size_hw):
        return plan.size_hw
    return size_hw


def _decode_as_a_stream(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> torch.Tensor:
    """Returns the resized frames, and holds only a few at their full size at any time."""
    if handle.decoder is not None:
        ctx.switches.count_fast("video_stream")
    size_hw = _streamed_hw(ctx, plan)
    source_pixels = math.prod(plan.source_hw)
    num_decoders = _num_decoders(handle, plan)
    open_decoder = partial(_open_decoder, ctx, handle, plan, is_only_decoder=num_decoders == 1)
    stream = iter(Stream(open_decoder, plan.frame_indices, num_decoders, 3 * source_pixels))
    resized = allocate((len(plan.frame_indices), 3, *size_hw), torch.uint8)
    batch_size = 1
    if plan.pre_resize:  # each call of that resize wakes every OpenMP thread, so more threads get more frames
        batch_size = max(min(torch.get_num_threads() // 2, _MOST_PIXELS_A_RESIZE // source_pixels), 1)
    while True:
        with naming_decoder_errors():
            batch = dict(islice(stream, batch_size))
        if not batch:
            return resized
        ctx.raise_if_cancelled()
        frames = _pre_resized(list(batch.values()), plan)
        if frames.shape[2:] != size_hw:
            frames = patchify.resize_as_transformers(frames, plan)
        for position, frame in zip(batch, frames.numpy()):
            copy_frame(resized.numpy()[position], frame)


def _pre_resized(frames: list[torch.Tensor], plan: Plan) -> torch.Tensor:
    """Returns the frames as planes, after the plan's `pre_resize`. Without one there is a single frame."""
    if plan.pre_resize is None:
        return frames[0][None].permute(0, 3, 1, 2)
    planes = np.empty((len(frames), 3, *plan.source_hw), np.uint8)
    for target, frame in zip(planes, frames):
        copy_frame(target, frame.numpy().transpose(2, 0, 1))
    return resize(torch.from_numpy(planes), list(plan.pre_resize.size_hw), plan.pre_resize.filter)


def _num_decoders(handle: VideoHandle, plan: Plan) -> int:
    """Returns as many as stock has, so that each decodes the same frames."""
    if handle.is_sequential:
        return 1
    return min(os.cpu_count() or 8, _MOST_DECODERS, len(plan.frame_indices))


def _open_decoder(
    ctx: RequestContext, handle: VideoHandle, plan: Plan, is_only_decoder: bool
) -> DecodeFrames:
    frames = handle.frames
    if frames is not None:
        return lambda indices: torch.stack([frames[index] for index in indices])
    if handle.is_sequential:
        assert handle.packet_index is not None
        return SequentialDecoder(handle.packet_index, plan.frame_indices[0], ctx.raise_if_cancelled)
    assert handle.decoder is not None
    decoder = handle.decoder._decoder
    if not is_only_decoder:  # as in stock, the open decoder serves only if there is no other
        decoder = type(decoder)(handle.file, **handle.decoder._tc_kwargs)
    return lambda indices: decoder.get_frames_at([index + handle.skipped_packets for index in indices]).data
