"""Checks a request before it is prepared, and its result afterwards. These cover SGLang's own path too."""

from collections.abc import Mapping, Sized

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs.fields import is_empty, url_of
from sglang_vl_fastpath.processor.inputs.warm_up import is_warm_up
from sglang_vl_fastpath.processor.validation.items import check_items
from sglang_vl_fastpath.processor.validation.positions import check_positions


def check_request(ctx: RequestContext) -> None:
    if "checks" in ctx.switches and not ctx.has_prompt:
        raise ValueError("A request with images or videos needs a prompt, as text or as a list of token ids.")
    if not is_empty(ctx.request.audio_data) and ctx.switches.use("dropped_media"):
        raise ValueError("The request has audio, and this model has no placeholder for that.")


def check_output(ctx: RequestContext, output: upstream.Output) -> None:
    if "checks" in ctx.switches:
        check_items(ctx, output)
        check_positions(ctx, output)
    if "dropped_media" in ctx.switches:
        for kind in ctx.media:
            _check_nothing_is_dropped(ctx, output, kind)


def _check_nothing_is_dropped(ctx: RequestContext, output: upstream.Output, kind: Kind) -> None:
    """Refuses media that has no placeholder. Stock answers as if it had not been sent."""
    placed = 0
    for item in output.mm_items:
        if item.modality.name.lower() == kind and item.offsets:
            placed += _count_grids(item.model_specific_data, kind) or 1
    # One preprocessed item may hold several images, or media of the other kind.
    sent = sum(_count_grids(item, kind) for item in ctx.preprocessed)
    for sent_item in ctx.media[kind]:
        if not ctx.sglang_processor._is_preprocessed_input(sent_item) and not is_warm_up(url_of(sent_item)):
            sent += 1
    if placed < sent:
        ctx.switches.count_fast("dropped_media")
        raise ValueError(
            f"The request has {sent} {kind}(s), and its prompt has a placeholder for {placed}. "
            f"Each needs its own {ctx.family.pad_token(kind)}, "
            "with the model's start and end token around it."
        )


def _count_grids(data: Mapping[str, object], kind: Kind) -> int:
    grid = data.get(f"{kind}_grid_thw")
    return len(grid) if isinstance(grid, Sized) else 0
