"""Chooses the decoders of a clip, and which frames each of them gets."""

import os
from collections.abc import Iterable
from functools import partial

import numpy as np

from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.video import container
from sglang_vl_fastpath.processor.video.probe import VideoHandle
from sglang_vl_fastpath.processor.video.references import Doubt
from sglang_vl_fastpath.processor.video.sequential import SequentialDecoder
from sglang_vl_fastpath.processor.video.skipping import SkippingDecoder, SkippingPlan
from sglang_vl_fastpath.processor.video.stream import DecodeFrames, Stream
from sglang_vl_fastpath.processor.workers.pools import usable_cores

MOST_DECODERS = 16


def stocks_number(handle: VideoHandle, plan: Plan) -> int:
    """Returns as many decoders as stock has. With those, each decodes the same frames as in stock."""
    if handle.is_sequential:
        return 1
    return min(os.cpu_count() or 8, MOST_DECODERS, len(plan.frame_indices))


def plan_skipping(ctx: RequestContext, handle: VideoHandle, plan: Plan) -> SkippingPlan | None:
    """Returns None if every frame is to be decoded. Counts the clip either way."""
    patch = ctx.switches.patches.get("skip_frames")
    if patch is None or handle.decoder is None:
        return None
    try:
        if handle.packet_index is None:
            raise Doubt("it needs torchcodec with a Demuxer, as in 0.17")
        if handle.is_on_gpu and not patch.is_named:
            raise Doubt("it has not been measured on a GPU's decoder. +skip_frames turns it on there")
        if container.indexes_by_decoding_order(handle.file) and not handle.is_sequential:
            raise Doubt("in this container, stock's seeking decides which frames it gets")
        skipping = SkippingPlan(handle.packet_index, handle.decoder._decoder.stream_index, plan.frame_indices)
    except Doubt as doubt:
        patch.count_fallback(str(doubt))
        return None
    patch.count_fast()
    return skipping


def open_stream(
    ctx: RequestContext, handle: VideoHandle, plan: Plan, skipping: SkippingPlan | None, front_first: bool
) -> Stream:
    """Returns the plan's frames. With `front_first`, the early ones must not wait for the late ones."""
    indices = plan.frame_indices
    most = MOST_DECODERS if handle.is_on_gpu else min(usable_cores(), MOST_DECODERS)
    if skipping:
        shares = _deal_out(plan, (run.pts_of for run in skipping.runs), most)
        open_plain = partial(open_decoder, ctx, handle, plan, is_only_decoder=False)
        device = handle.decoder._tc_kwargs["device"] if handle.decoder and handle.is_on_gpu else "cpu"
        arguments = (skipping, plan.source_hw, device, open_plain, ctx.raise_if_cancelled)
        return Stream(partial(SkippingDecoder, *arguments), indices, shares, plan.source_hw)

    if front_first and handle.packet_index and not handle.is_sequential and not handle.skipped_packets:
        shares = _deal_out(plan, handle.packet_index.by_key_frame(sorted(set(indices))).values(), most)
    else:
        consecutive = np.array_split(np.arange(len(indices)), stocks_number(handle, plan))
        shares = [share.tolist() for share in consecutive]
    open_plain = partial(open_decoder, ctx, handle, plan, is_only_decoder=len(shares) == 1)
    return Stream(open_plain, indices, shares, plan.source_hw)


def _deal_out(plan: Plan, groups: Iterable[Iterable[int]], most_decoders: int) -> list[list[int]]:
    """Returns each decoder's positions in the plan. A group of frames has one key frame, and stays together.

    The next group goes to the decoder with the fewest frames, so that all move through the clip side by side.
    """
    positions_of: dict[int, list[int]] = {}
    for position, index in enumerate(plan.frame_indices):
        positions_of.setdefault(index, []).append(position)
    shares: list[list[int]] = [[] for _ in range(most_decoders)]
    for group in groups:
        min(shares, key=len).extend(position for index in group for position in positions_of[index])
    return [share for share in shares if share]


def open_decoder(ctx: RequestContext, handle: VideoHandle, plan: Plan, is_only_decoder: bool) -> DecodeFrames:
    """Returns a decoder that skips nothing."""
    frames = handle.frames
    if frames is not None:
        return lambda indices: [frames[index] for index in indices]
    if handle.is_sequential:
        assert handle.packet_index is not None
        return SequentialDecoder(handle.packet_index, plan.frame_indices[0], ctx.raise_if_cancelled)
    assert handle.decoder is not None
    decoder = handle.decoder._decoder
    if not is_only_decoder:  # as in stock, the open decoder serves only if there is no other
        decoder = type(decoder)(handle.file, **handle.decoder._tc_kwargs)
    skipped = handle.skipped_packets
    return lambda indices: list(decoder.get_frames_at([index + skipped for index in indices]).data)
