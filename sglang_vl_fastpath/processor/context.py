"""The state of a processor, and that of one request. `setup.py` builds both."""

import contextlib
import enum
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.cache.cache import MediaCache
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.models.base import ModelFamily, ServerConfig
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.workers.pools import Workers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from sglang_vl_fastpath.processor.early.link import SchedulerLink


@dataclass(frozen=True)
class ProcessorState:
    """What a processor keeps from its start to its end."""

    family: ModelFamily
    workers: Workers
    tokenizer: "PreTrainedTokenizerBase"  # a copy that threads may share, since nobody changes its settings
    context_length: int
    cache: MediaCache | None = None
    link: "SchedulerLink | None" = None  # for early requests
    why_steps_stay_together: str | None = "the model's tower is not one that it knows"  # for `frame_steps`
    is_trial: bool = False  # whether it only serves the trial at the start


@dataclass(frozen=True)
class Placement:
    """On which device SGLang would do each step, and what it would make. Our path does the same."""

    resize_devices: Mapping[Kind, str | None]  # None is the CPU
    gpu_image_decode: object = False  # SGLang's own setting, which its loader takes
    gpu_video_decode: bool = False
    keeps_features_on_gpu: bool = False
    gpu_feature_budget: Callable[[], float] = lambda: (
        math.inf
    )  # the bytes of a request's images that may stay
    resizes_large_images_on_cpu: bool = False
    retries_on_cpu: bool = False  # when the GPU is out of memory
    dtype: torch.dtype | None = None  # of the pixel values. None leaves them in float32
    memory_pool: Callable[[str | None], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    has_pool_per_call: bool = False  # closing such a pool aborts the process if another thread is in one
    download: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.cpu

    def resizes_on_cpu(self, kind: Kind) -> bool:
        return self.resize_devices[kind] in (None, "cpu")


class IdentityScheme(enum.Enum):
    """How items are formed and hashed. `output/identity.py` carries it out."""

    PER_ITEM = enum.auto()  # under `chat_prefix`: each image or video by itself, whatever else is sent
    STOCK = enum.auto()  # as on SGLang's general path
    ARTIFACT = enum.auto()  # as on SGLang's artifact path
    NONE = enum.auto()  # on an encoder server, whose features go straight to its own tower


@dataclass(frozen=True)
class RequestContext:
    """One request's state, which each step gets as its first argument."""

    state: ProcessorState
    switches: Switches
    configs: Mapping[Kind, ServerConfig]
    placement: Placement
    identity_scheme: IdentityScheme
    # An encoder server has neither of the next two, and runs no step that reads them.
    sglang_processor: upstream.Processor
    request: upstream.Request
    media: Mapping[Kind, list[object]]  # the items as they were sent, without empty entries
    prompt: str | list[int] = ""  # a client may have sent anything. `has_prompt` tells
    # Whether SGLang would take its artifact path, which it has for a Qwen request with images alone.
    # There it reads and hashes them otherwise, and `--mm-preprocess-cache-size-mb` caches them.
    is_artifact_path: bool = False
    tenant: object = None  # what keeps clients' cached media apart
    hashes_tenant: bool = False  # whether only the items can tell the scheduler of a salt
    _cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def family(self) -> ModelFamily:
        return self.state.family

    @property
    def workers(self) -> Workers:
        return self.state.workers

    @property
    def cache(self) -> MediaCache | None:
        return self.state.cache if "media_cache" in self.switches else None

    @property
    def has_prompt(self) -> bool:
        """Whether the prompt is text or a list of ids, and is not empty."""
        return bool(self.prompt) and (isinstance(self.prompt, str) or type(self.prompt[0]) is int)

    @property
    def counts(self) -> dict[Kind, int]:
        return {kind: len(items) for kind, items in self.media.items()}

    @cached_property
    def preprocessed(self) -> list[Mapping[str, object]]:
        """The items that came as pixel values or embeddings."""
        dicts = [item for items in self.media.values() for item in items if isinstance(item, dict)]
        return list(filter(self.sglang_processor._is_preprocessed_input, dicts))

    def cancel(self) -> None:
        self._cancelled.set()

    def raise_if_cancelled(self) -> None:
        """Stops a thread's work once nobody waits for its result. Threads call this between frames."""
        if self._cancelled.is_set():
            raise ValueError("The request was cancelled while its media was being prepared.")
