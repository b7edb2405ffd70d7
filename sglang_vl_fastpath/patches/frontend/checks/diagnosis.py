"""Finds what is wrong with a request on which stock has raised something other than ValueError.

Asking only afterwards keeps every request that stock serves as it is.
"""

import errno
import traceback
from collections.abc import Iterator

import torch
from PIL import Image

from sglang_vl_fastpath.patches.families import GLM, QWEN
from sglang_vl_fastpath.patches.fixes.call import Call
from sglang_vl_fastpath.patches.frontend.checks.items import grid_fault

_VIDEO_DECODERS = (
    "torchcodec",
    "decord",
    "sglang.srt.utils.video_decoder",
    "sglang_vl_fastpath.media.frames",
    "sglang_vl_fastpath.media.in_order",
)
_MOST_DETAIL = 200
_SHORTAGES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC)
_WORDS_OF_THE_SERVERS = (
    *("CUDA", "HIP error", "Failed to create", "libtorchcodec"),
    *("out of memory", "allocate memory", "start new thread"),
)


def cause_of(error: Exception, call: Call) -> str | None:
    """None if the fault may be the server's."""
    chain = list(_chain(error))
    if any(map(_is_the_servers, chain)):
        return None
    detail = f"{type(chain[-1]).__name__}: {chain[-1]}".partition("\n")[0][:_MOST_DETAIL]
    if call.preprocessed:
        grids = (one[key] for one in call.preprocessed for key in one if str(key).endswith("_grid_thw"))
        faults = (grid_fault(grid, call.processor.image_processor.merge_size) for grid in grids)
        return next(
            filter(None, faults),
            f"The preprocessed input is incomplete or does not fit the prompt ({detail}).",
        )
    modules = [
        frame.f_globals.get("__name__", "")
        for one in chain
        for frame, _ in traceback.walk_tb(one.__traceback__)
    ]
    if any(module.startswith(_VIDEO_DECODERS) for module in modules):
        if call.hint:
            return f"The video cannot be decoded ({detail}). {call.hint}"
        return (
            "The video cannot be decoded. It may be damaged, change its resolution midway, "
            f"or lack the key frames that seeking needs. Encode it again ({detail})."
        )
    if any(module.startswith("PIL.") for module in modules):
        return f"The image cannot be decoded ({detail})."
    return _bad_ids(call) or call.hint or _not_a_file(call, detail) or _miscounted(call)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_the_servers(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | ImportError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno in _SHORTAGES)
        or any(words in str(error) for words in _WORDS_OF_THE_SERVERS)
    )


def _bad_ids(call: Call) -> str | None:
    size = call.owner.hf_config.get_text_config().vocab_size
    if isinstance(call.prompt, list) and not all(type(one) is int and 0 <= one < size for one in call.prompt):
        return f"The prompt's token ids must be whole numbers from 0 to {size - 1}."
    return None


def _not_a_file(call: Call, detail: str) -> str | None:
    for kind, some in call.media.items():
        for place, one in enumerate(some):
            readable = (str, bytes, *[Image.Image] * (kind == "image"))
            if not isinstance(getattr(one, "url", one), readable):
                return f"This model cannot read {kind} {place}, which is a {type(one).__name__} ({detail})."
    return None


def _miscounted(call: Call) -> str | None:
    for kind, some in call.media.items():
        if (pads := call.pads_in_the_prompt(kind)) != len(some):
            return (
                f"The prompt has {pads} {call.pad(kind)} for {len(some)} {kind}(s). "
                "It needs exactly one for each, and none in the text itself."
            )
    return _misplaced(call)


def _misplaced(call: Call) -> str | None:
    text = call.processor.tokenizer.decode(call.prompt) if isinstance(call.prompt, list) else call.prompt
    marks = (GLM if call.is_glm else QWEN).marks
    for kind, (start, end) in marks.items():
        if text.count(placeholder := start + call.pad(kind) + end) != len(call.media[kind]):
            return f"Each {call.pad(kind)} in the prompt must stand between {start} and {end}."
        text = text.replace(placeholder, " ")
    for mark in (mark for pair in marks.values() for mark in pair if mark in text):
        return f"The prompt has {mark} in its text. That token may stand only around a pad token."
    return None
