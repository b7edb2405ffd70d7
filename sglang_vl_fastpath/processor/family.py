"""What a family of models must say about itself. `qwen.py` and `glm.py` each have one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from sglang_vl_fastpath.common.families import ProcessorFamily
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.form import Form
from sglang_vl_fastpath.processor.limits import Limits
from sglang_vl_fastpath.processor.plan import Plan, Probe, Rules

KINDS = ("image", "video")


class Family(ABC):
    record: ClassVar[ProcessorFamily]
    states_times: ClassVar[bool] = True  # whether a prompt says when each frame is shown
    uses_times: ClassVar[bool] = True  # in its prompt or in its positions
    chooses_a_background: ClassVar[bool] = False  # whether stock lays a transparent image on one
    has_channels_last: ClassVar[bool] = False  # in the frames that stock gives transformers
    takes_given_frames: ClassVar[bool] = True  # whether stock serves a video that is an array
    takes_the_image_tag: ClassVar[bool] = False  # whether stock takes `<image>` for a placeholder
    needs_marks: ClassVar[tuple[str, ...]]  # the kinds whose pad token counts only between its marks
    takes_dicts: ClassVar[tuple[str, ...]] = ()  # the kinds whose URL stock looks for in a dict
    keeps_ids_beside_images: ClassVar[bool] = False  # whether stock leaves a client's ids as they are
    frames_are: ClassVar[str] = "video"  # the kind whose pad token a video's frames get

    def __init__(self, whole: Any) -> None:
        self.whole = whole  # transformers' processor
        # A checkpoint's tokenizer may carry options, which transformers gives to the two parts.
        found = whole._merge_kwargs(whole.valid_processor_kwargs, whole.tokenizer.init_kwargs)
        self._usual = {kind: found[f"{kind}s_kwargs"] for kind in KINDS}
        self._usual["video"].pop("return_metadata", None)

    def pad(self, kind: str) -> str:
        return getattr(self.whole, f"{kind}_token")

    def pad_id(self, kind: str) -> int:
        return getattr(self.whole, f"{kind}_token_id")

    def placeholder(self, kind: str) -> str:
        return self.pad(kind).join(self.record.marks[kind])

    def has_sound_marks(self, text: str, counts: Mapping[str, int]) -> bool:
        """Whether stock would find each item's tokens where we put them."""
        return True

    def form(self, kind: str, options: upstream.Config, is_called_alone: bool = False) -> Form:
        """A part that SGLang calls alone does not get the tokenizer's options."""
        usual = {} if is_called_alone else self._usual[kind]
        merged = {**usual, **options}
        merged.pop("return_tensors", None)  # each call asks for tensors itself
        return Form(kind, getattr(self.whole, f"{kind}_processor"), merged)

    @abstractmethod
    def rules(self, kind: str, config: upstream.Config, fixes: frozenset[str]) -> Rules: ...

    def known_to_stock(self, url: object) -> frozenset[str]:
        """Those of a video's own options that stock follows."""
        return frozenset()

    def with_the_servers(self, rules: Rules, limits: Limits) -> tuple[Limits, frozenset[str]]:
        """An item's limits, with those of the server's that stock cannot follow, and the fix for that."""
        return limits, frozenset()

    @abstractmethod
    def plan_video(self, rules: Rules, probe: Probe, limits: Limits, given: object) -> Plan: ...

    def joins_videos(self, steps: Sequence[int]) -> bool:
        """Whether stock makes one item of videos with so many time steps."""
        return False

    @abstractmethod
    def positions(
        self, owner: Any, ids: torch.Tensor, items: list[upstream.Item], data: Mapping[str, torch.Tensor]
    ) -> upstream.Positioned:
        """`data` has the grids and the timing of all items, by their names."""

    def forgets_grids(self, items: list[upstream.Item]) -> bool:
        """Whether stock's `compute_mrope_positions` would use only some of these."""
        return False

    @abstractmethod
    def output_fields(self, owner: Any) -> dict[str, object]:
        """Those of SGLang's result that do not depend on the request."""
