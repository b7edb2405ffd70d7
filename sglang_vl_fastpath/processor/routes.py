"""Carries a request's own limits through the places where SGLang would lose them before our processor."""

import contextlib
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.cache.sources import key_of
from sglang_vl_fastpath.processor.limits import (
    FIELDS,
    Options,
    for_all,
    is_listed,
    items_in,
    of_one,
    own_options,
    picked,
)

TENANT = "fastpath_tenant"  # among the options of an item that goes to an encoder server


def tenant_of(request: upstream.Request) -> object:
    """What keeps clients' cached media apart. An embedding request has neither field."""
    return [getattr(request, name, None) for name in ("cache_salt", "extra_key")]


def split_a_batch(site: Site, self: Any, i: int) -> object:
    """Stock loses the options when it splits a batch, or a request for several samples."""
    is_new = i not in vars(self).get("_sub_obj_cache", ())
    row = site.original(self, i)
    if not is_new or not row.contains_mm_input():
        return row
    if self.batch_size > 1:
        row.fastpath_row = i
    if site.patch.sibling("request_options"):
        if "fastpath_options" not in vars(self):
            self.fastpath_options = {kind: _options_by_row(self, kind) for kind in FIELDS}
        for kind, field in FIELDS.items():
            if own := self.fastpath_options[kind][i % self.batch_size] or getattr(self, field, None):
                setattr(row, field, {**(getattr(self, field, None) or {}), **own})
    return row


def _options_by_row(batch: Any, kind: str) -> list[Options]:
    """Each row's share of the lists, which have a value for each item of the batch, or for each row."""
    field = getattr(batch, f"{kind}_data")
    sent = field[: batch.batch_size] if isinstance(field, list) else [field] * batch.batch_size
    counts = [len(items_in(one)) for one in sent]
    rows: list[Options] = [{} for _ in range(batch.batch_size)]
    for key, values in for_all(batch, kind).items():
        if not is_listed(key, values):
            continue
        is_nested = key not in ("size", "image_mean", "image_std") and any(
            isinstance(one, list) for one in values
        )
        if len(values) == sum(counts) and not is_nested:
            for row, count, stop in zip(rows, counts, accumulate(counts)):
                row[key] = values[stop - count : stop]
        elif len(values) == len(rows) and (is_nested or {*counts} - {0, len(values)}):
            for row, count, value in zip(rows, counts, values):
                row[key] = value if is_listed(key, value) else [value] * count
    return rows


@contextlib.contextmanager
def naming_the_row(request: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if (row := getattr(request, "fastpath_row", None)) is None:
            raise
        raise ValueError(f"Row {row} of the batch: {error}") from error


def pass_to_an_encoder(site: Site, self: object, request_obj: upstream.Request) -> object:
    """An encoder server gets only each item's own options. Its cache must also know whose item that is."""
    entries = site.original(self, request_obj)
    for kind in () if site.patch.idle else FIELDS:
        some = [entry for entry in entries if entry["modality"].name.lower() == kind]
        for place, entry in enumerate(some):
            if site.patch.sibling("request_options"):
                entry |= of_one(for_all(request_obj, kind), place, len(some)) | picked(
                    own_options(entry), kind
                )
            if site.patch.sibling("media_cache"):
                entry[TENANT] = key_of("tenant", tenant_of(request_obj))
    return entries
