"""Says what the model saw of each item, for a reply that asks with `return_media_details` and for the log."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.types import ItemMetadata, MediaRequest
from sglang_vl_fastpath.processor.validation.errors import ROW
from sglang_vl_fastpath.telemetry.log import logger

OPTION = "return_media_details"
REPORT = "fastpath_media_report"  # the attribute in which a request and each of its rows have their `Report`

Entry = dict[str, Any]


@dataclass
class Report:
    """Collects the entries of one request. Only a request that asks for them, or is logged, has one."""

    is_asked_for: bool
    request_logs: Sequence[logging.Logger] = ()  # SGLang's, under `--log-requests`
    by_row: dict[int, list[Entry]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as None, so that SGLang's dumps of requests open without this package."""
        return type(None), ()

    def add(self, request: Any, entries: list[Entry]) -> None:
        self.by_row[getattr(request, ROW, 0)] = entries
        for log in self.request_logs:
            log.info(
                json.dumps({"event": "request.media_details", "rid": request.rid, "media_details": entries})
            )


def is_asked_for(mm_processor_kwargs: object) -> bool:
    value = mm_processor_kwargs.get(OPTION) if isinstance(mm_processor_kwargs, Mapping) else None
    return str(value).lower() in ("true", "1")


def record(ctx: RequestContext, items: Sequence[tuple[MediaRequest, ItemMetadata]]) -> None:
    """Gives the request's report, if it has one, an entry for each item. They come in the prompt's order."""
    if report := getattr(ctx.request, REPORT, None):
        report.add(ctx.request, [_entry(ctx, request, item) for request, item in items])


def explain_absence(request: Any, reason: str) -> None:
    """Logs why a request that asks for its details gets null."""
    report = getattr(request, REPORT, None)
    if report and report.is_asked_for:
        logger.info("request %s has no media_details, since %s", request.rid, reason)


def _entry(ctx: RequestContext, request: MediaRequest, item: ItemMetadata) -> Entry:
    """Returns one item's entry. It must not tell whether the item came from the cache."""
    config = ctx.configs[item.kind].processor_config
    _, rows, columns = item.grid
    source_height, source_width = item.shown_hw
    entry = {
        "kind": item.kind,
        "index": request.index,
        "source_width": source_width,
        "source_height": source_height,
        "width": columns * config.patch_size,
        "height": rows * config.patch_size,
        "tokens": item.num_patches // config["merge_size"] ** 2,
        "fixes": sorted(request.fixes | item.fixes),
    }
    if item.kind == "video":
        entry["frame_seconds"] = [round(float(seconds), 6) for seconds in item.timestamps]
    return entry
