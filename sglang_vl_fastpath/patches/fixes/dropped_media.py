"""Stock answers as if media that has no placeholder had not been sent."""

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.frontend.checks.call import Call


def check(call: Call, output: upstream.Output) -> None:
    for kind, given in call.media.items():
        items = [item for item in output.mm_items if item.modality.name.lower() == kind]
        placed = sum(_placed(item, kind) for item in items)
        # One preprocessed item may hold several images, or media of the other kind.
        sent = (
            sum(map(_held, items, [kind] * len(items)))
            if call.preprocessed
            else sum(one is not None for one in given)
        )
        if placed < sent and call.patch.corrects("dropped_media"):
            raise ValueError(
                f"The request has {sent} {kind}(s), and its prompt has a placeholder for {placed}. "
                f"Each needs its own {call.pad(kind)}, with the model's start and end token around it."
            )


def _held(item: upstream.Item, kind: str) -> int:
    grid = item.model_specific_data.get(f"{kind}_grid_thw")
    return 1 if grid is None else len(grid)


def _placed(item: upstream.Item, kind: str) -> int:
    return _held(item, kind) if item.offsets else 0
