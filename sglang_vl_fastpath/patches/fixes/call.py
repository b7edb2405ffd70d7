"""One request to a processor, as the checks and the fixes see it."""

import copy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.applied import AppliedPatch


@dataclass
class Call:
    patch: AppliedPatch
    owner: Any  # SGLang's processor
    prompt: str | list[int]
    media: dict[str, list[Any]]  # the images and the videos
    is_checked: bool  # whether the family's `_checks` patch is on
    options: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of each, from `request_options`
    video_metadata: list[Any] = field(default_factory=list)  # of each video that has been sampled so far
    is_expanded: bool = False  # the prompt, while `expanded_ids` is off
    expected_runs: list[int] | None = None  # of pad tokens, from `expanded_ids`
    frame_caps: set[int] = field(default_factory=set)  # that `request_options` has made for GLM's videos

    @property
    def processor(self) -> Any:
        """transformers' own."""
        return self.owner._processor

    def is_for(self, whole_processor: str) -> bool:
        return type(self.processor).__name__ == whole_processor

    def pad(self, kind: str) -> str:
        return getattr(self.processor, f"{kind}_token")

    def pads_in_the_prompt(self, kind: str) -> int:
        if isinstance(self.prompt, str):
            return self.prompt.count(self.pad(kind))
        return self.prompt.count(getattr(self.processor, f"{kind}_token_id"))

    @property
    def preprocessed(self) -> list[dict[str, Any]]:
        return [one for some in self.media.values() for one in some if self.owner._is_preprocessed_input(one)]

    @property
    def goes_image_by_image(self) -> bool:
        """Whether SGLang takes its shorter way for requests with images alone."""
        has_one = getattr(self.owner, "artifact_modality", None) and not (
            self.media["video"] or self.preprocessed
        )
        return bool(
            has_one
            and (self.owner.uses_media_artifacts_without_cache or self.owner.mm_preprocess_cache.enabled)
        )

    def take_the_general_way(self) -> None:
        self.owner = copy.copy(self.owner)
        self.owner.uses_media_artifacts_without_cache = False
        self.owner.mm_preprocess_cache = SimpleNamespace(enabled=False)


CALL = job.Scoped[Call | None]("fastpath_call", None)
