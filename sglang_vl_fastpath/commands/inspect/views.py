"""Runs SGLang's real processor on one file, and returns what the tower would get."""

import asyncio
import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sglang_vl_fastpath.commands.checkpoint import Resolved, load_hf_processor
from sglang_vl_fastpath.common import describing
from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig
from sglang_vl_fastpath.processor.output import details
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.testing.parts import build_processor

# These change how pixels are kept and sent, and not what the tower gets.
PLAIN_FEATURES = "-media_cache,-byte_pixels,-chat_prefix"
_NAMING_THE_ITEM = re.compile(r"^An exception occurred while loading \w+ data at index 0: ")


class View(NamedTuple):
    """One side's result for a file. A TIFF has an entry and a feature for each page."""

    entries: list[details.Entry]
    features: list[torch.Tensor]
    digest: str = ""  # of all that the model gets: pixels, ids and positions
    refusal: str | None = None


class Viewer:
    """The model's processor, under the patches that are on."""

    def __init__(self, resolved: Resolved) -> None:
        arguments, model_config, _ = resolved
        family = describing.processor_family(model_config.hf_config.architectures)
        assert family is not None
        self._processor = build_processor(
            family.processor, model_config, arguments, load_hf_processor(arguments)
        )
        self._switches = self._processor.fastpath_switches() if self.is_ours else None

    @property
    def is_ours(self) -> bool:
        return getattr(self._processor, "fastpath", None) is not None

    def config(self, kind: Kind) -> HfProcessorConfig:
        settings = getattr(self._processor, f"{kind}_config") or {}
        return self._processor.fastpath.family.processor_config(kind, settings)

    def close(self) -> None:
        self._processor.shutdown()

    def views(self, kind: Kind, content: bytes | str, options: Mapping[str, Any]) -> list[View]:
        """Returns stock's view and ours. Without its fixes, our processor gives stock's very bits."""
        assert self._switches is not None
        as_stock = self._switches.without(*self._switches.fixes)
        return [self._view(switches, kind, content, options) for switches in (as_stock, self._switches)]

    def _view(self, switches: Switches, kind: Kind, content: bytes | str, options: Mapping[str, Any]) -> View:
        from sglang.srt.managers.io_struct import GenerateReqInput

        prompt = self._processor.fastpath.family.placeholder(kind)
        request = GenerateReqInput(
            text=prompt, mm_processor_kwargs=dict(options), **{f"{kind}_data": [content]}
        )
        report = details.Report(is_asked_for=True)
        setattr(request, details.REPORT, report)
        self._processor.fastpath_switches = lambda: switches
        work = self._processor.process_mm_data_async(request.image_data, prompt, request)
        try:
            output = asyncio.run(work)
        except Exception as error:  # one file must not end a folder's run, whatever a decoder raises
            cause = _NAMING_THE_ITEM.sub("", " ".join(str(error).split())) or type(error).__name__
            return View([], [], refusal=cause[0].upper() + cause[1:])
        if not report.by_row:
            return View([], [], refusal="SGLang's own processor has served it, which tells no details.")

        features = [item.feature.float() for item in output.mm_items]
        digest = hashlib.sha256(repr(list(output.input_ids)).encode())
        for tensor in (*features, output.mrope_positions):
            digest.update(tensor.contiguous().numpy().data)
        return View(report.by_row[0], features, digest.hexdigest())
