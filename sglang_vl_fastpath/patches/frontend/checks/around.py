"""The checks before a request is prepared, while it is, and afterwards."""

import contextlib
from collections.abc import Iterator

from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.frontend.checks import items, prompt
from sglang_vl_fastpath.patches.frontend.checks.diagnosis import cause_of


def check_request(call: Call) -> None:
    is_usable = call.prompt and (isinstance(call.prompt, str) or type(call.prompt[0]) is int)
    if call.is_checked and not is_usable:
        raise ValueError("A request with images or videos needs a prompt, as text or as a list of token ids.")


@contextlib.contextmanager
def naming_the_cause(call: Call | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if call and call.is_checked and call.hint:
            raise ValueError(f"{str(error).rstrip('.')}. {call.hint}") from error
        raise
    except Exception as error:
        if call and call.is_checked and (cause := cause_of(error, call)):
            raise ValueError(cause) from error
        raise


def check_result(call: Call, output: upstream.Output, request: upstream.Request) -> None:
    if call.is_checked:
        items.check(call, output)
        prompt.check(call, output, request)
