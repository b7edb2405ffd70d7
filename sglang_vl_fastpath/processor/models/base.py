"""What a family of models must tell the processor. `qwen.py` and `glm.py` implement it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from transformers import ProcessorMixin

from sglang_vl_fastpath.common.families import ProcessorFamily
from sglang_vl_fastpath.common.media import KINDS, Kind
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs.options import MediaOptions, SentOptions
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig
from sglang_vl_fastpath.processor.plan import Plan, VideoProbe


class ServerConfig(NamedTuple):
    """What the checkpoint and the server lay down for one kind of media."""

    processor_config: HfProcessorConfig
    settings: upstream.Settings  # this kind's part of `--mm-process-config`
    fixes: frozenset[str]  # the fixes that are on


class ModelFamily(ABC):
    record: ClassVar[ProcessorFamily]

    # The prompt
    states_times: ClassVar[bool] = True  # whether it says in text when each frame is shown
    uses_times: ClassVar[bool] = True  # whether the model learns the times at all, in text or by positions
    frames_kind: ClassVar[Kind] = "video"  # the kind whose pad token a video's frames get
    kinds_that_need_marks: ClassVar[tuple[Kind, ...]]  # their pad token counts only between its start and end

    # What stock SGLang does for this family, which we do too unless a fix is on
    stock_chooses_background: ClassVar[bool] = False  # for a transparent image
    stock_has_channels_last: ClassVar[bool] = False  # in the frames that it gives transformers
    stock_takes_ready_frames: ClassVar[bool] = True  # whether it serves a video that is an array
    stock_takes_image_tag: ClassVar[bool] = False  # whether `<image>` is a placeholder
    stock_keeps_ids_beside_images: ClassVar[bool] = False  # whether it leaves a client's ids as they are
    stock_takes_dicts_for: ClassVar[tuple[Kind, ...]] = ()  # the kinds whose URL it looks for in a dict

    def __init__(self, hf_processor: ProcessorMixin) -> None:
        self.hf_processor = hf_processor
        # A checkpoint's tokenizer may carry options, which transformers gives to the image and video
        # processors.
        merged = hf_processor._merge_kwargs(
            hf_processor.valid_processor_kwargs, hf_processor.tokenizer.init_kwargs
        )
        self._default_kwargs = {kind: merged[f"{kind}s_kwargs"] for kind in KINDS}
        self._default_kwargs["video"].pop("return_metadata", None)

    def pad_token(self, kind: Kind) -> str:
        return getattr(self.hf_processor, f"{kind}_token")

    def pad_id(self, kind: Kind) -> int:
        return getattr(self.hf_processor, f"{kind}_token_id")

    def placeholder(self, kind: Kind) -> str:
        """Returns the pad token between its marks, as a chat template writes it."""
        start_token, end_token = self.record.marks[kind]
        return start_token + self.pad_token(kind) + end_token

    def has_sound_marks(self, text: str, counts: Mapping[Kind, int]) -> bool:
        """Returns whether stock would find each item's tokens where we put them."""
        return True

    def processor_config(self, kind: Kind, kwargs: upstream.Settings) -> HfProcessorConfig:
        """Returns the config for media that goes through `hf_processor`, as on SGLang's general path."""
        return self.direct_processor_config(kind, {**self._default_kwargs[kind], **kwargs})

    def direct_processor_config(self, kind: Kind, kwargs: upstream.Settings) -> HfProcessorConfig:
        """Returns the config for an image or video processor that SGLang calls without `hf_processor`."""
        own = {
            name: value for name, value in kwargs.items() if name != "return_tensors"
        }  # each call sets that
        return HfProcessorConfig(kind, getattr(self.hf_processor, f"{kind}_processor"), own)

    @abstractmethod
    def server_config(self, kind: Kind, settings: upstream.Settings, fixes: frozenset[str]) -> ServerConfig:
        """Returns the config in which transformers gets those of the `settings` that are meant for it."""

    def options_that_stock_follows(self, url: object, options: SentOptions) -> frozenset[str]:
        """Returns the names of those among a video's own options that need no fix."""
        return frozenset()

    def with_server_limits(
        self, config: ServerConfig, options: MediaOptions
    ) -> tuple[MediaOptions, frozenset[str]]:
        """Returns the options with those of the server's limits that stock cannot follow, and
        the fixes used.
        """
        return options, frozenset()

    @abstractmethod
    def plan_video(
        self, config: ServerConfig, probe: VideoProbe, options: MediaOptions, sent: object
    ) -> Plan:
        """Returns which frames of a video the model gets, at which size and with which times."""

    @abstractmethod
    def frame_ceiling(self, config: ServerConfig, count: int) -> float:
        """Returns the most pixels that the operator and the checkpoint allow each of `count` frames."""

    def stock_joins_videos(self, steps: Sequence[int]) -> bool:
        """Returns whether stock makes one item of videos that have these numbers of time steps."""
        return False

    @abstractmethod
    def positions(
        self,
        sglang_processor: upstream.Processor,
        ids: torch.Tensor,
        items: list[upstream.Item],
        data: Mapping[str, torch.Tensor],
    ) -> upstream.MropePositions:
        """Returns M-RoPE's positions. `data` has the grids and the timing of all items, by their names."""

    def stock_forgets_grids(self, items: list[upstream.Item]) -> bool:
        """Returns whether stock's `compute_mrope_positions` would use only some of these items."""
        return False

    @abstractmethod
    def output_fields(self, sglang_processor: upstream.Processor) -> dict[str, object]:
        """Returns the fields of SGLang's result that do not depend on the request."""
