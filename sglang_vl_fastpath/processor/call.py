"""One request to SGLang's processor, as it arrived."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.family import Family
from sglang_vl_fastpath.processor.limits import is_empty
from sglang_vl_fastpath.processor.switches import Switches


@dataclass(frozen=True)
class Call:
    owner: upstream.Processor
    patch: AppliedPatch  # the family's `_processor`
    family: Family
    switches: Switches
    prompt: Any  # text or ids, unless the client has erred
    media: dict[str, list[Any]]  # the images and the videos
    request: upstream.Request

    @property
    def has_a_prompt(self) -> bool:
        return bool(self.prompt) and (isinstance(self.prompt, str) or type(self.prompt[0]) is int)

    @property
    def has_audio(self) -> bool:
        return not is_empty(self.request.audio_data)

    @property
    def counts(self) -> dict[str, int]:
        return {kind: len(some) for kind, some in self.media.items()}

    @cached_property
    def preprocessed(self) -> list[dict[str, Any]]:
        return [one for some in self.media.values() for one in some if self.owner._is_preprocessed_input(one)]

    @cached_property
    def is_short_way(self) -> bool:
        """Whether SGLang would take its shorter way for a request with images alone."""
        owner = self.owner
        has_one = hasattr(owner, "artifact_modality") and not (
            self.request.video_data or self.request.audio_data
        )
        return has_one and (owner.uses_media_artifacts_without_cache or owner.mm_preprocess_cache.enabled)

    def takes_dicts(self, kind: str) -> bool:
        """Whether stock looks for an item's URL in a dict."""
        return self.is_short_way or kind in self.family.takes_dicts

    def leave(self, reason: str) -> None:
        """Say that SGLang's own code serves this request."""
        self.patch.step_aside(reason)
        for name in ("media_cache", *["media"] * bool(self.media["video"])):
            if name in self.switches:
                self.switches.patches[name].left()
