"""Checks the offsets, ids and positions of a processor's result, with which the scheduler indexes tables."""

import torch

from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream

_USUAL_NEW_TOKENS = 128  # SGLang's default


def check_positions(ctx: RequestContext, output: upstream.Output) -> None:
    if ctx.preprocessed:  # such input may bring its own offsets, ids and positions
        _check_offsets(output)
        _check_own_positions(ctx, output)
    if any(item.get("padded_input_ids") is not None for item in ctx.preprocessed):
        _check_own_padding(output)
        output.padded_input_ids = None  # the scheduler pads with the hashes of what was really sent
    ahead = int(output.mrope_position_delta)
    if ahead > 0:  # positions run ahead of tokens after a long time-lapse, or by a client's own delta
        _leave_room_to_decode(ctx, len(output.input_ids) + ahead)


def _spans(output: upstream.Output) -> list[tuple[int, ...]]:
    return sorted(tuple(span) for item in output.mm_items for span in item.offsets or ())


def _check_offsets(output: upstream.Output) -> None:
    length = len(output.input_ids)
    end = 0
    for first, last in _spans(output):
        if not end <= first <= last < length:
            raise ValueError(
                f"The offsets {(first, last)} overlap others or pass the prompt's {length} tokens."
            )
        end = last + 1


def most_positions(ctx: RequestContext) -> int:
    return ctx.sglang_processor.hf_config.get_text_config().max_position_embeddings


def _check_own_positions(ctx: RequestContext, output: upstream.Output) -> None:
    positions = output.mrope_positions
    delta = output.mrope_position_delta
    length = len(output.input_ids)
    if positions.shape != (3, length) or delta.numel() != 1:
        raise ValueError(f"The positions have the shape {list(positions.shape)} for {length} tokens.")
    limit = max(most_positions(ctx), length)
    are_whole = {positions.dtype, delta.dtype} <= {torch.int32, torch.int64}
    if not (are_whole and ((positions >= 0) & (positions < limit)).all() and delta >= -length):
        raise ValueError(f"The positions must be whole numbers from 0 to {limit - 1}.")


def _check_own_padding(output: upstream.Output) -> None:
    padded = list(output.padded_input_ids or ())
    for first, last in _spans(output):
        padded[first : last + 1] = output.input_ids[first : last + 1]
    if padded != list(output.input_ids):
        raise ValueError("The padded ids must equal the prompt's ids wherever there is no media.")


def _leave_room_to_decode(ctx: RequestContext, next_position: int) -> None:
    """Ends the answer at the model's last position.

    Unlike `position_limit`, this also acts without the fixes.
    """
    room = most_positions(ctx) - next_position
    if room < 1:
        raise ValueError(
            f"The prompt needs {next_position} positions, and the model has {most_positions(ctx)}. "
            "A video takes some for each second, so send a shorter one."
        )
    sampling = ctx.request.sampling_params or {}
    asked = sampling.get("max_new_tokens", _USUAL_NEW_TOKENS)
    if asked is None or asked > room:
        ctx.request.sampling_params = sampling | {"max_new_tokens": room}
