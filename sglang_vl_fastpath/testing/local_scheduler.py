"""Takes a processor's requests, early ones too, as far as the language model's input. It needs no server."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch

from sglang_vl_fastpath.common.item_marks import EarlyPrefillTerms
from sglang_vl_fastpath.testing import parts, path


class LocalScheduler:
    """Has the methods of `SchedulerLink`. Like a prefix cache, it skips the last prompt's tokens."""

    terms = EarlyPrefillTerms(why_not=None)
    takes_early_requests = True

    def __init__(self, processor: parts.Processor, model: Any) -> None:
        self._processor = processor
        self._model = model
        self.ids: list[int] = []  # of the last prompt, with its items' pad values
        self.rows: list[torch.Tensor] = []  # the language model's input for each of those
        self.positions: list[torch.Tensor] = []  # of each request
        self.computed: list[range] = []  # the tokens that each request has cost
        if state := getattr(processor.sglang, "fastpath", None):
            processor.sglang.fastpath = replace(state, link=self)

    def take(self, output: Any) -> int:
        """Embeds a request's new tokens, and returns the number of its known ones."""
        ids, inputs = path.deliver(self._processor, output)
        known = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ids[:-1], self.ids))))
        self.rows[known:] = path.embed(self._model, (ids, inputs, known, len(ids)))
        self.ids = ids
        self.positions.append(inputs.mrope_positions)
        self.computed.append(range(known, len(ids)))
        return known

    async def prefill(self, request: object, build: Callable[[], Any]) -> int:
        return self.take(build())

    def why_not(self, request: object) -> None:
        return None

    def would_cut_off(self, ids: list[int]) -> bool:
        return False

    def check_length(self, request: object, ids: list[int]) -> None:
        """Takes a prompt of any length."""

    def are_others_waiting(self, request: object) -> bool:
        return False

    def has_room_for(self, request: object) -> bool:
        return self.takes_early_requests
