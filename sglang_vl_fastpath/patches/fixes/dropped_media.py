"""Stock answers as if media that has no placeholder had not been sent."""

from collections.abc import Mapping, Sized
from typing import Any

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call


def check(call: Call, output: upstream.Output, request: Any) -> None:
    if request.audio_data and call.patch.corrects("dropped_media"):
        raise ValueError("The request has audio, and this model has no placeholder for that.")
    for kind, given in call.media.items():
        items = [item for item in output.mm_items if item.modality.name.lower() == kind and item.offsets]
        placed = sum(_count(item.model_specific_data, kind) or 1 for item in items)
        # One preprocessed item may hold several images, or media of the other kind.
        sent = sum(one is not None and not call.owner._is_preprocessed_input(one) for one in given)
        sent += sum(_count(one, kind) for one in call.preprocessed)
        if placed < sent and call.patch.corrects("dropped_media"):
            raise ValueError(
                f"The request has {sent} {kind}(s), and its prompt has a placeholder for {placed}. "
                f"Each needs its own {call.pad(kind)}, with the model's start and end token around it."
            )


def _count(data: Mapping[str, Any], kind: str) -> int:
    grid = data.get(f"{kind}_grid_thw")
    return len(grid) if isinstance(grid, Sized) else 0
