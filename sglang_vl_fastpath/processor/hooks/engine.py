"""Gives the methods of `sglang.Engine` the argument `mm_processor_kwargs`, which its requests have."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.hooks import upstream

# The method builds its request itself, so the options reach `routes.generate_request` beside the call.
options_of_the_call: ContextVar[object] = ContextVar("mm_processor_kwargs", default=None)


def call(
    site: Site, self: object, *args: object, mm_processor_kwargs: object = None, **kwargs: object
) -> object:
    with _passing_on(site, mm_processor_kwargs):
        return site.original(self, *args, **kwargs)


async def async_call(
    site: Site, self: object, *args: object, mm_processor_kwargs: object = None, **kwargs: object
) -> object:
    with _passing_on(site, mm_processor_kwargs):
        return await site.original(self, *args, **kwargs)


@contextlib.contextmanager
def _passing_on(site: Site, options: object) -> Iterator[None]:
    if options:
        _ensure_a_carrier(site)
    token = options_of_the_call.set(options)
    try:
        yield
    finally:
        options_of_the_call.reset(token)


def _ensure_a_carrier(site: Site) -> None:
    upstream.load(upstream.Http)  # `request_bodies` is applied with this module, which no Engine imports
    if not site.patch.sibling("request_bodies"):
        raise TypeError(
            "mm_processor_kwargs cannot be passed on in this SGLang. The warnings in the log say why."
        )
