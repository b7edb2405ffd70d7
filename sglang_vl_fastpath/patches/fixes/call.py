"""One request to a processor, as the checks and the fixes see it."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from sglang_vl_fastpath.media import job
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patches.families import GLM, family_of

Options = dict[str, Any]  # the limits on one item


@dataclass
class Call:
    patch: AppliedPatch
    owner: Any  # SGLang's processor
    prompt: str | list[int]
    media: dict[str, list[Any]]  # the images and the videos
    is_checked: bool  # whether the family's `_checks` patch is on
    claims_hashes: bool = False  # of its images' contents
    sent_ids: list[int] | None = None  # the prompt as it came, if that was not as text
    hint: str | None = None  # names the fix that is off, should stock fail on a fault that was found
    video_metadata: list[Any] = field(default_factory=list)  # of each of Qwen's videos that has been sampled
    places: dict[int, int] = field(default_factory=dict)  # of GLM's videos, by the id of their readers
    expected_runs: list[int] | None = None  # of pad tokens, from `expanded_ids`
    # From `request_options`: each item's options, and for a changed item what stock would have had
    options: dict[str, list[Options]] = field(default_factory=dict)
    limited: dict[int, tuple[object, Options]] = field(default_factory=dict)  # the item, by the new one's id
    limited_keys: dict[str, tuple[str, Options]] = field(default_factory=dict)  # SGLang's key, by the new key
    servers_options: Options = field(default_factory=dict)  # for each video, from `glm_server_limits`

    @property
    def processor(self) -> Any:
        """transformers' own."""
        return self.owner._processor

    @property
    def is_glm(self) -> bool:
        return family_of(self.processor) is GLM

    def is_for(self, *whole_processors: str) -> bool:
        return type(self.processor).__name__ in whole_processors

    def pad(self, kind: str) -> str:
        return getattr(self.processor, f"{kind}_token")

    def pad_id(self, kind: str) -> int:
        return getattr(self.processor, f"{kind}_token_id")

    def runs_in(self, ids: Iterable[int]) -> list[int]:
        """The length of each run of pad tokens."""
        pads = list(map(self.pad_id, self.media))
        return [len(list(run)) for token, run in groupby(ids) if token in pads]

    def pads_in_the_prompt(self, kind: str) -> int:
        if isinstance(self.prompt, str):
            return self.prompt.count(self.pad(kind))
        return self.prompt.count(self.pad_id(kind))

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
