"""Finds the client's fault in a request on which something other than a ValueError was raised.

Asking only afterwards keeps every request that stock serves as it is, and costs a sound request nothing.
Each function that looks for one fault returns a message for the client, or None.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from functools import partial

from PIL import Image

from sglang_vl_fastpath.processor import prompt
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.inputs import data_urls
from sglang_vl_fastpath.processor.inputs.fields import url_of
from sglang_vl_fastpath.processor.models import glm
from sglang_vl_fastpath.processor.types import FrameList
from sglang_vl_fastpath.processor.validation.errors import VideoDecodeError, causes_of, is_servers_fault
from sglang_vl_fastpath.processor.validation.items import grid_fault

# Others' modules that decode video. They raise no error of their own type, so a traceback must tell.
_VIDEO_LIBRARIES = ("torchcodec", "decord", "sglang.srt.utils.video_decoder")
_MOST_DETAIL = 200  # characters


def naming_bad_media(ctx: RequestContext) -> contextlib.AbstractContextManager[None]:
    """Returns a context that turns a decoder's failure into a ValueError. It needs no prompt."""
    return _as_value_error(ctx, _undecodable)


@contextlib.contextmanager
def naming_the_cause(ctx: RequestContext) -> Iterator[None]:
    """Turns any fault of the client's into a ValueError, and names a fix that would have served
    the request.
    """
    try:
        with _as_value_error(ctx, partial(_clients_fault, ctx)):
            yield
    except ValueError as error:
        hint = _fix_that_is_off(ctx) if "checks" in ctx.switches else None
        if hint and hint not in str(error):
            raise ValueError(f"{str(error).rstrip('.')}. {hint}") from error
        raise


@contextlib.contextmanager
def _as_value_error(ctx: RequestContext, find_fault: Callable[[Exception], str | None]) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        fault = find_fault(error) if "checks" in ctx.switches and not is_servers_fault(error) else None
        if fault:
            raise ValueError(fault) from error
        raise


def _clients_fault(ctx: RequestContext, error: Exception) -> str | None:
    if ctx.preprocessed:
        return (
            _bad_grid(ctx)
            or f"The preprocessed input is incomplete or does not fit the prompt ({_detail(error)})."
        )
    return (
        _undecodable(error)
        or _bad_ids(ctx)
        or _fix_that_is_off(ctx)
        or _not_a_file(ctx, error)
        or _miscounted_pads(ctx)
        or _misplaced_marks(ctx)
    )


def _detail(error: Exception) -> str:
    """Returns the first line of the error from which all others followed."""
    *_, first = causes_of(error)
    return f"{type(first).__name__}: {first}".partition("\n")[0][:_MOST_DETAIL]


def _bad_grid(ctx: RequestContext) -> str | None:
    merge_size = ctx.family.hf_processor.image_processor.merge_size
    for item in ctx.preprocessed:
        for name, value in item.items():
            if str(name).endswith("_grid_thw") and (fault := grid_fault(value, merge_size)):
                return fault
    return None


def _undecodable(error: Exception) -> str | None:
    modules = [
        frame.f_globals.get("__name__", "")
        for cause in causes_of(error)
        for frame, _ in traceback.walk_tb(cause.__traceback__)
    ]
    if isinstance(error, VideoDecodeError) or any(module.startswith(_VIDEO_LIBRARIES) for module in modules):
        return (
            "The video cannot be decoded. It may be damaged, change its resolution midway, "
            f"or lack the key frames that seeking needs. Encode it again ({_detail(error)})."
        )
    if any(module.startswith("PIL.") for module in modules):
        return f"The image cannot be decoded ({_detail(error)})."
    return None


def _fix_that_is_off(ctx: RequestContext) -> str | None:
    if ctx.preprocessed or not ctx.has_prompt or _bad_ids(ctx):
        return None
    if "expanded_ids" not in ctx.switches and prompt.collapsed(ctx.family, ctx.counts, _text_of(ctx)):
        return (
            "The prompt's pad tokens are already expanded. "
            "Send one for each image and video, or start the server with +expanded_ids."
        )
    urls = map(url_of, ctx.media["video"])
    if "frame_lists" not in ctx.switches and any(
        isinstance(url, FrameList) or data_urls.jpeg_frames(url) for url in urls
    ):
        return (
            "This model takes a video as a file, and not as these frames, unless the server has +frame_lists."
        )
    if isinstance(ctx.family, glm.Glm46) and "glm_server_limits" not in ctx.switches:
        for kind, names in glm.QWENS_SETTINGS.items():
            for name in names:
                if ctx.media[kind] and name in ctx.configs[kind].settings:
                    return f"This model takes no {name} in --mm-process-config without +glm_server_limits."
    return None


def _text_of(ctx: RequestContext) -> str:
    return ctx.prompt if isinstance(ctx.prompt, str) else ctx.state.tokenizer.decode(ctx.prompt)


def _bad_ids(ctx: RequestContext) -> str | None:
    size = ctx.sglang_processor.hf_config.get_text_config().vocab_size
    if isinstance(ctx.prompt, list) and not all(
        type(token) is int and 0 <= token < size for token in ctx.prompt
    ):
        return f"The prompt's token ids must be whole numbers from 0 to {size - 1}."
    return None


def _not_a_file(ctx: RequestContext, error: Exception) -> str | None:
    for kind, items in ctx.media.items():
        readable = (str, bytes, Image.Image) if kind == "image" else (str, bytes)
        for index, item in enumerate(items):
            if not isinstance(getattr(item, "url", item), readable):
                type_name = type(item).__name__
                return f"This model cannot read {kind} {index}, which is a {type_name} ({_detail(error)})."
    return None


def _miscounted_pads(ctx: RequestContext) -> str | None:
    for kind, count in ctx.counts.items():
        pad = ctx.family.pad_token(kind)
        pads = _text_of(ctx).count(pad)
        if pads != count:
            return (
                f"The prompt has {pads} {pad} for {count} {kind}(s). "
                "It needs exactly one for each, and none in the text itself."
            )
    return None


def _misplaced_marks(ctx: RequestContext) -> str | None:
    text = _text_of(ctx)
    marks = ctx.family.record.marks
    for kind, count in ctx.counts.items():
        placeholder = ctx.family.placeholder(kind)
        if text.count(placeholder) != count:
            start_token, end_token = marks[kind]
            pad = ctx.family.pad_token(kind)
            return f"Each {pad} in the prompt must stand between {start_token} and {end_token}."
        text = text.replace(placeholder, " ")
    for mark in (mark for pair in marks.values() for mark in pair):
        if mark in text:
            return f"The prompt has {mark} in its text. That token may stand only around a pad token."
    return None
