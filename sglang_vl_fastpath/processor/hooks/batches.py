"""Gives each row of a batch its options and its number. Stock loses the options when it splits a batch."""

from itertools import accumulate

from sglang_vl_fastpath.common.media import KINDS, Kind
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs import fields
from sglang_vl_fastpath.processor.inputs.options import SentOptions
from sglang_vl_fastpath.processor.output.details import REPORT
from sglang_vl_fastpath.processor.validation.errors import ROW

_OPTIONS_BY_ROW = "fastpath_options_by_row"  # the attribute in which a batch keeps them, for each kind


def get_row(site: Site, self: upstream.Batch, i: int) -> object:
    """Returns row `i` of a batch, or of a request for several samples."""
    is_new = i not in vars(self).get("_sub_obj_cache", ())
    row = site.original(self, i)
    if not is_new or not row.contains_mm_input():
        return row
    if self.batch_size > 1:
        setattr(row, ROW, i)
    for name in (*fields.TENANT_FIELDS, "mm_processor_kwargs", REPORT):
        if name in vars(self) and not hasattr(type(self), name):  # `routes.generate_request` has added it
            setattr(row, name, getattr(self, name))
    if site.patch.sibling("request_options"):
        if _OPTIONS_BY_ROW not in vars(self):
            vars(self)[_OPTIONS_BY_ROW] = {kind: _options_by_row(self, kind) for kind in KINDS}
        for kind, field in fields.CONFIG_FIELDS.items():
            own = vars(self)[_OPTIONS_BY_ROW][kind][i % self.batch_size]
            if options := (getattr(self, field, None) or {}) | own:
                setattr(row, field, options)
    return row


def _options_by_row(batch: upstream.Batch, kind: Kind) -> list[SentOptions]:
    """Returns each row's share of the options that are lists.

    Such a list has a value for each item of the whole batch, or for each row. If it has as many values as
    each row has items, it stays as it is, and so serves each row as it would serve that row alone.
    """
    media = getattr(batch, f"{kind}_data")
    media_by_row = media[: batch.batch_size] if isinstance(media, list) else [media] * batch.batch_size
    counts = [len(fields.items_in(field)) for field in media_by_row]
    rows: list[SentOptions] = [{} for _ in range(batch.batch_size)]
    for name, values in fields.shared_options(batch, kind).items():
        if not fields.is_listed(name, values):
            continue
        is_nested = name not in fields.LISTS_OF_NUMBERS and any(isinstance(value, list) for value in values)
        fits_each_row = set(counts) <= {0, len(values)}
        if len(values) == sum(counts) and not is_nested:
            for row, count, stop in zip(rows, counts, accumulate(counts)):
                row[name] = values[stop - count : stop]
        elif len(values) == len(rows) and (is_nested or not fits_each_row):
            for row, count, value in zip(rows, counts, values):
                row[name] = value if fields.is_listed(name, value) else [value] * count
    for row in rows:
        row.update({name: fields.as_listed(name, values) for name, values in row.items()})
    return rows
