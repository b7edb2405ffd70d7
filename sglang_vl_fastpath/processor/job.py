"""One request's state, which each step gets as an argument."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sglang_vl_fastpath.processor.cache.visit import Cache
from sglang_vl_fastpath.processor.family import Family
from sglang_vl_fastpath.processor.limits import Limits
from sglang_vl_fastpath.processor.plan import Rules
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.workers import Workers


class Wanted(NamedTuple):
    """One of a request's images or videos."""

    kind: str
    place: int  # among those of its kind
    given: object  # as the request has it, with its options
    url: object  # without them. It may also be bytes, or pixels
    limits: Limits
    fixes: frozenset[str] = frozenset()  # that acted on the way here
    page: int | None = None  # its number among the pictures of a TIFF that has several pages


class Placement(NamedTuple):
    """Where SGLang would do each step, and what it would make."""

    devices: Mapping[str, str | None]  # on which transformers resizes each kind
    decodes_jpeg_on_the_card: object = False
    decodes_video_on_the_card: bool = False
    keeps_features_on_the_card: bool = False
    retries_on_the_cpu: bool = False  # when the card is full
    resizes_large_images_on_the_cpu: bool = False
    room_on_the_card: Callable[[], float] = lambda: math.inf  # bytes, for one request's images
    dtype: torch.dtype | None = None  # to which pixels are cast
    pool: Callable[[str | None], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    has_a_pool_per_call: bool = False  # whose end aborts the process while another thread is in one
    download: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.cpu

    def is_cpu(self, kind: str) -> bool:
        return self.devices[kind] in (None, "cpu")


@dataclass(frozen=True)
class Job:
    family: Family
    switches: Switches
    rules: Mapping[str, Rules]  # by kind
    placement: Placement
    workers: Workers
    context_length: int
    cache: Cache | None = None
    tenant: object = None  # what keeps clients' cached media apart
    identity_scheme: str = ""  # since an item is kept with its identity
    _cancelled: threading.Event = field(default_factory=threading.Event)

    def cancel(self) -> None:
        self._cancelled.set()

    def raise_if_cancelled(self) -> None:
        """Threads call this between chunks: nobody waits for their result any more."""
        if self._cancelled.is_set():
            raise ValueError("The request was cancelled while its media was being prepared.")
