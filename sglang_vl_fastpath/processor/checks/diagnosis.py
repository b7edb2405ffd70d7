"""Finds what is wrong with a request on which something other than ValueError was raised.

Asking only afterwards keeps every request that stock serves as it is, and costs a sound one nothing.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from functools import partial

import torch
from PIL import Image

from sglang_vl_fastpath.processor import glm, prompt
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.checks.items import grid_fault
from sglang_vl_fastpath.processor.limits import url_of
from sglang_vl_fastpath.processor.reading import SHORTAGES, FrameList
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.video import frame_lists

_VIDEO_DECODERS = (
    "torchcodec",
    "decord",
    "sglang.srt.utils.video_decoder",
    "sglang_vl_fastpath.processor.video.stream",
    "sglang_vl_fastpath.processor.video.webp",
    "sglang_vl_fastpath.processor.video.in_order",
)
_MOST_DETAIL = 200
_WORDS_OF_THE_SERVERS = (
    *("CUDA", "HIP error", "Failed to create", "libtorchcodec"),
    *("out of memory", "allocate memory", "start new thread"),
)


@contextlib.contextmanager
def naming_bad_media(
    switches: Switches, cause_of: Callable[[Exception], str | None] | None = None
) -> Iterator[None]:
    """Turns a client's fault into a ValueError. One that may be the server's stays as it is."""
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        is_the_clients = "checks" in switches and not any(map(_is_the_servers, _chain(error)))
        if is_the_clients and (cause := (cause_of or _undecodable)(error)):
            raise ValueError(cause) from error
        raise


@contextlib.contextmanager
def naming_the_cause(call: Call) -> Iterator[None]:
    try:
        with naming_bad_media(call.switches, partial(_cause_of, call)):
            yield
    except ValueError as error:
        if "checks" in call.switches and (hint := _fix_that_is_off(call)) and hint not in str(error):
            raise ValueError(f"{str(error).rstrip('.')}. {hint}") from error
        raise


def _cause_of(call: Call, error: Exception) -> str | None:
    detail = _detail(error)
    if call.preprocessed:
        grids = (one[key] for one in call.preprocessed for key in one if str(key).endswith("_grid_thw"))
        faults = (grid_fault(grid, call.family.whole.image_processor.merge_size) for grid in grids)
        return next(
            filter(None, faults),
            f"The preprocessed input is incomplete or does not fit the prompt ({detail}).",
        )
    return (
        _undecodable(error)
        or _bad_ids(call)
        or _fix_that_is_off(call)
        or _not_a_file(call, detail)
        or _miscounted(call)
    )


def _detail(error: Exception) -> str:
    *_, first = _chain(error)
    return f"{type(first).__name__}: {first}".partition("\n")[0][:_MOST_DETAIL]


def _undecodable(error: Exception) -> str | None:
    modules = [
        frame.f_globals.get("__name__", "")
        for one in _chain(error)
        for frame, _ in traceback.walk_tb(one.__traceback__)
    ]
    if any(module.startswith(_VIDEO_DECODERS) for module in modules):
        return (
            "The video cannot be decoded. It may be damaged, change its resolution midway, "
            f"or lack the key frames that seeking needs. Encode it again ({_detail(error)})."
        )
    is_pillows = any(module.startswith("PIL.") for module in modules)
    return f"The image cannot be decoded ({_detail(error)})." if is_pillows else None


def _fix_that_is_off(call: Call) -> str | None:
    """Names the switch with which the request would have been served."""
    if call.preprocessed or not call.has_a_prompt or _bad_ids(call):
        return None
    if "expanded_ids" not in call.switches and prompt.collapsed(call.family, call.counts, _text(call)):
        return (
            "The prompt's pad tokens are already expanded. "
            "Send one for each image and video, or start the server with +expanded_ids."
        )
    urls = list(map(url_of, call.media["video"]))
    has_frames = any(isinstance(url, FrameList) or frame_lists.of_a_sequence(url) for url in urls)
    if has_frames and "frame_lists" not in call.switches:
        return (
            "This model takes a video as a file, and not as these frames, unless the server has +frame_lists."
        )
    configs = {"image": call.owner.image_config, "video": call.owner.video_config}
    foreign = [
        key for kind, keys in glm.FOREIGN.items() if call.media[kind] for key in keys if key in configs[kind]
    ]
    if foreign and isinstance(call.family, glm.Glm46) and "glm_server_limits" not in call.switches:
        return f"This model takes no {foreign[0]} in --mm-process-config without +glm_server_limits."
    return None


def _text(call: Call) -> str:
    return call.family.whole.tokenizer.decode(call.prompt) if isinstance(call.prompt, list) else call.prompt


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_the_servers(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | ImportError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno in SHORTAGES)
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
        pads = _text(call).count(call.family.pad(kind))
        if pads != len(some):
            return (
                f"The prompt has {pads} {call.family.pad(kind)} for {len(some)} {kind}(s). "
                "It needs exactly one for each, and none in the text itself."
            )
    return _misplaced(call)


def _misplaced(call: Call) -> str | None:
    text, marks = _text(call), call.family.record.marks
    for kind, (start, end) in marks.items():
        if text.count(placeholder := start + call.family.pad(kind) + end) != len(call.media[kind]):
            return f"Each {call.family.pad(kind)} in the prompt must stand between {start} and {end}."
        text = text.replace(placeholder, " ")
    for mark in (mark for pair in marks.values() for mark in pair if mark in text):
        return f"The prompt has {mark} in its text. That token may stand only around a pad token."
    return None
