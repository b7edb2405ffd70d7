"""The checks of a request before it is prepared, and of its result. These cover SGLang's own path too."""

from collections.abc import Mapping, Sized
from typing import Any

from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.backgrounds import is_warm_up
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.checks import items, positions
from sglang_vl_fastpath.processor.limits import url_of


def check_request(call: Call) -> None:
    if "checks" in call.switches and not call.has_a_prompt:
        raise ValueError("A request with images or videos needs a prompt, as text or as a list of token ids.")
    if call.has_audio and call.switches.runs("dropped_media"):
        raise ValueError("The request has audio, and this model has no placeholder for that.")


def check(call: Call, output: upstream.Output) -> None:
    if "checks" in call.switches:
        items.check(call, output)
        positions.check(call, output, call.request)
    if "dropped_media" in call.switches:
        _check_nothing_is_dropped(call, output)


def _check_nothing_is_dropped(call: Call, output: upstream.Output) -> None:
    """Stock answers as if media that has no placeholder had not been sent."""
    for kind, given in call.media.items():
        some = [item for item in output.mm_items if item.modality.name.lower() == kind and item.offsets]
        placed = sum(_count(item.model_specific_data, kind) or 1 for item in some)
        # One preprocessed item may hold several images, or media of the other kind.
        sent = sum(
            not call.owner._is_preprocessed_input(one) and not is_warm_up(url_of(one)) for one in given
        )
        sent += sum(_count(one, kind) for one in call.preprocessed)
        if placed < sent and call.switches.runs("dropped_media"):
            raise ValueError(
                f"The request has {sent} {kind}(s), and its prompt has a placeholder for {placed}. "
                f"Each needs its own {call.family.pad(kind)}, with the model's start and end token around it."
            )


def _count(data: Mapping[str, Any], kind: str) -> int:
    grid = data.get(f"{kind}_grid_thw")
    return len(grid) if isinstance(grid, Sized) else 0
