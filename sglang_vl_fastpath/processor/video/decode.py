"""Decodes the frames that a plan names and resizes them: as a stream on a CPU, or else all at once."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise

import numpy as np
import torch
from torchvision.transforms.functional import resize

from sglang_vl_fastpath.common.media import SizeHW
from sglang_vl_fastpath.ops import resize as resize_op
from sglang_vl_fastpath.ops.pixels import allocate
from sglang_vl_fastpath.processor import patchify
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.models.sizing import MOST_FRAMES
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.types import FrameList, PlannedItem
from sglang_vl_fastpath.processor.validation.errors import naming_decoder_errors
from sglang_vl_fastpath.processor.video import decoders, packets
from sglang_vl_fastpath.processor.video.frames import ListedFrames
from sglang_vl_fastpath.processor.video.probe import VideoHandle, can_read_packets, has_torchcodec
from sglang_vl_fastpath.processor.video.stream import copy_frame
from sglang_vl_fastpath.processor.workers.stopwatch import Stopwatch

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
    upstream.check_decoded_bytes(decoders.stocks_number(handle, plan) * 3 * math.prod(plan.source_hw))
    upstream.check_decoded_bytes(len(plan.frame_indices) * 3 * math.prod(_streamed_hw(ctx, plan)))


def peak_bytes(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> int:
    """Returns an estimate of the host memory that preparing the video takes."""
    count = len(plan.frame_indices)
    source_pixels = math.prod(plan.source_hw)
    if handle.probe.origin == "file" and not _is_streamed(ctx, handle):
        return _BYTES_A_PIXEL * count * max(source_pixels, math.prod(plan.size_hw))
    decoders_bytes = _DECODER_BYTES_A_PIXEL * min(count, decoders.MOST_DECODERS) * source_pixels
    return decoders_bytes + _BYTES_A_PIXEL * count * math.prod(plan.size_hw)


def pixels_to_decode(handle: VideoHandle, plan: Plan) -> int:
    """Returns a measure of the work. A file's decoder also goes through the frames that are not taken."""
    indices = plan.frame_indices
    count = max(indices) - min(indices) + 1 if handle.probe.origin == "file" else len(indices)
    return count * math.prod(plan.source_hw)


# Decoding


def can_be_cut(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> bool:
    """Returns whether some of the video's time steps can be prepared without the others.

    transformers sizes frames by their number, so they must have their final size before it sees them.
    """
    if handle.probe.origin == "ready" or not patchify.resizes_as_planned(ctx, plan, plan.size_hw):
        return False
    if _is_streamed(ctx, handle):
        return _streamed_hw(ctx, plan) == plan.size_hw
    is_sized = (plan.pre_resize.size_hw if plan.pre_resize else plan.source_hw) == plan.size_hw
    return is_sized and handle.is_on_gpu and handle.packet_index is not None


class StretchDecoder:
    """Decodes a video in consecutive stretches, which usually are just one. Its decoders last for all."""

    def __init__(
        self, ctx: RequestContext, item: PlannedItem[VideoHandle], stretches: Sequence[Plan]
    ) -> None:
        self._ctx = ctx
        self._item = item
        self._remaining = list(stretches)
        self._frames = _decode_stretches(ctx, item.handle, item.plan, stretches)

    def decode_next(self) -> PlannedItem[FrameList]:
        """Returns the next stretch with its frames as its handle, as 8-bit (count, 3, height, width)."""
        self._ctx.raise_if_cancelled()
        item = self._item
        plan = self._remaining.pop(0)
        with Stopwatch("video") as watch:
            frames = item.handle.ready_frames
            if frames is None:
                frames = next(self._frames)
            if not self._remaining:
                self._frames.close()  # frees the decoders
        if isinstance(item.handle.frames, ListedFrames):
            plan = replace(plan, fixes=plan.fixes | item.handle.frames.fixes)
        self._item = replace(item, cost=0)  # the cost so far goes to the first stretch
        return PlannedItem(
            item.media,
            item.key,
            plan,
            frames,
            item.matches_digest,
            item.cost + watch.seconds,
            item.source_key,
        )


def _decode_stretches(
    ctx: RequestContext, handle: VideoHandle, plan: Plan, stretches: Sequence[Plan]
) -> Generator[torch.Tensor, None, None]:
    try:
        if _is_streamed(ctx, handle):
            decoded = _decode_as_a_stream(ctx, handle, plan, stretches)
        else:
            ctx.switches.count_fallback(
                "video_stream", "the video is not a clip that torchcodec decodes on the CPU"
            )
            decoded = _decode_at_full_size(ctx, handle, plan, stretches)
        for frames in decoded:
            yield frames if plan.flip_axis is None else frames.flip(plan.flip_axis)
    except RuntimeError as error:
        lacks_the_fix = (
            "frame_order" not in ctx.switches and handle.decoder is not None and can_read_packets()
        )
        if lacks_the_fix and packets.is_misread_by_seeking(packets.PacketIndex(handle.file)):
            raise ValueError(_SEEKING_FAILS) from error
        raise


def _is_streamed(ctx: RequestContext, handle: VideoHandle) -> bool:
    if handle.probe.origin == "list":
        return True
    can_stream = handle.decoder is not None and has_torchcodec() and not handle.is_on_gpu
    return can_stream and "video_stream" in ctx.switches


def _decode_at_full_size(
    ctx: RequestContext, handle: VideoHandle, plan: Plan, stretches: Sequence[Plan]
) -> Iterator[torch.Tensor]:
    """Yields each stretch's frames after the plan's `pre_resize`, on the device that decodes them."""
    done = 0
    skipping = decoders.plan_skipping(ctx, handle, plan) if handle.is_on_gpu else None
    if skipping or len(stretches) > 1:
        # SGLang's call would open its decoders anew for each stretch, and start each at a key frame.
        stream = iter(decoders.open_stream(ctx, handle, plan, skipping, front_first=True))
        try:
            for frames in _gather(stream, stretches):
                yield _pre_resized_on_device(ctx, frames, plan)
                done += 1
        except RuntimeError as error:
            if not _is_gpu_full(ctx, error):
                raise
        del stream
    for stretch in stretches[done:]:
        yield _pre_resized_on_device(ctx, _decode_at_once(ctx, handle, stretch), plan)


def _gather(stream: Iterator[tuple[int, torch.Tensor]], stretches: Sequence[Plan]) -> Iterator[torch.Tensor]:
    """Yields each stretch's frames in one tensor, as soon as the stream has brought them."""
    arrived: dict[int, torch.Tensor] = {}
    for positions in _positions_of(stretches):
        with naming_decoder_errors():
            while not all(position in arrived for position in positions):
                arrived.update([next(stream)])
        yield torch.stack([arrived.pop(position) for position in positions])


def _positions_of(stretches: Sequence[Plan]) -> list[range]:
    """Returns where each stretch's frames are among those of the whole plan."""
    bounds = accumulate((len(stretch.frame_indices) for stretch in stretches), initial=0)
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _decode_at_once(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> torch.Tensor:
    with naming_decoder_errors():
        if handle.decoder is None or handle.is_sequential:
            decode = decoders.open_decoder(ctx, handle, plan, is_only_decoder=True)
            return torch.stack(decode(list(plan.frame_indices)))
        indices = [index + handle.skipped_packets for index in plan.frame_indices]
        return _decode_with_sglang(ctx, handle.decoder, indices)


def _pre_resized_on_device(ctx: RequestContext, frames: torch.Tensor, plan: Plan) -> torch.Tensor:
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
        if not (_is_gpu_full(ctx, error) and getattr(decoder, "decodes_on_cuda", False)):
            raise
    torch.cuda.empty_cache()
    return decoder.on_cpu().get_frames_as_tensor(indices)  # type: ignore[attr-defined]  # SGLang 1.0 has it


def _is_gpu_full(ctx: RequestContext, error: RuntimeError) -> bool:
    """Returns whether SGLang would answer this error by decoding on the CPU."""
    is_full = patchify.is_out_of_memory(error) or "Failed to create" in str(error)
    return is_full and ctx.placement.retries_on_cpu


def _streamed_hw(ctx: RequestContext, plan: Plan) -> SizeHW:
    """Returns the size at which a stream leaves the frames.

    Where it can, it makes transformers' resize too.
    """
    size_hw = plan.pre_resize.size_hw if plan.pre_resize else plan.source_hw
    if ctx.placement.resizes_on_cpu("video") and patchify.resizes_as_planned(ctx, plan, size_hw):
        return plan.size_hw
    return size_hw


def _decode_as_a_stream(
    ctx: RequestContext, handle: VideoHandle, plan: Plan, stretches: Sequence[Plan]
) -> Iterator[torch.Tensor]:
    """Yields each stretch's resized frames, and holds only a few at their full size at any time."""
    if handle.decoder is not None:
        ctx.switches.count_fast("video_stream")
    size_hw = _streamed_hw(ctx, plan)
    with naming_decoder_errors():
        skipping = decoders.plan_skipping(ctx, handle, plan)
        stream = iter(decoders.open_stream(ctx, handle, plan, skipping, front_first=len(stretches) > 1))
    resized = allocate((len(plan.frame_indices), 3, *size_hw), torch.uint8)
    is_ready = np.zeros(len(resized), bool)
    batch_size = 1
    if plan.pre_resize:  # that resize uses every thread, so more threads get more frames
        most_frames = _MOST_PIXELS_A_RESIZE // math.prod(plan.source_hw)
        batch_size = max(min(torch.get_num_threads(), most_frames), 1)

    for positions in _positions_of(stretches):
        while not is_ready[: positions.stop].all():
            with naming_decoder_errors():
                batch = dict(islice(stream, batch_size))
            ctx.raise_if_cancelled()
            frames = _pre_resized(list(batch.values()), plan)
            if frames.shape[2:] != size_hw:
                frames = patchify.resize_as_transformers(frames, plan)
            for position, frame in zip(batch, frames.numpy()):
                copy_frame(resized.numpy()[position], frame)
                is_ready[position] = True
        yield resized[positions.start : positions.stop]


def _pre_resized(frames: list[torch.Tensor], plan: Plan) -> torch.Tensor:
    """Returns the frames as planes, after the plan's `pre_resize`. Without one there is a single frame."""
    if plan.pre_resize is None:
        return frames[0][None].permute(0, 3, 1, 2)
    size_hw, resize_filter = plan.pre_resize
    have_its_size = all(frame.shape[:2] == plan.source_hw for frame in frames)
    if (
        have_its_size
        and size_hw != plan.source_hw
        and resize_op.covers(plan.source_hw, size_hw, resize_filter.value)
    ):
        return resize_op.resize_frames(frames, size_hw, resize_filter.value)
    planes = np.empty((len(frames), 3, *plan.source_hw), np.uint8)
    for target, frame in zip(planes, frames):
        copy_frame(target, frame.numpy().transpose(2, 0, 1))
    return resize(torch.from_numpy(planes), list(size_hw), resize_filter)
