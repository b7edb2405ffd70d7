"""Gives the methods of `sglang.Engine` the argument `mm_processor_kwargs`, which its requests
already have.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from sglang_vl_fastpath.patcher.sites import Site

# The method builds its request itself, so the options reach `routes.generate_request` beside the call.
options_of_the_call: ContextVar[object] = ContextVar("mm_processor_kwargs", default=None)


def call(
    site: Site, self: object, *args: object, mm_processor_kwargs: object = None, **kwargs: object
) -> object:
    with _passing_on(mm_processor_kwargs):
        return site.original(self, *args, **kwargs)


async def async_call(
    site: Site, self: object, *args: object, mm_processor_kwargs: object = None, **kwargs: object
) -> object:
    with _passing_on(mm_processor_kwargs):
        return await site.original(self, *args, **kwargs)


@contextlib.contextmanager
def _passing_on(options: object) -> Iterator[None]:
    token = options_of_the_call.set(options)
    try:
        yield
    finally:
        options_of_the_call.reset(token)
