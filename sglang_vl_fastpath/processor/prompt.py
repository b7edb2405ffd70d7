"""Reads a request's prompt, and gives each placeholder as many pad tokens as its item needs.

`parse` comes before any media is read. `tokenize` runs meanwhile, and `expand` once the grids are known.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from transformers.video_utils import VideoMetadata

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.models.base import ModelFamily
from sglang_vl_fastpath.processor.types import ItemMetadata, MediaRequest

Spans = list[tuple[int, int]]  # the first and the last token of each of an item's runs of pad tokens

_IMAGE_TAG = "<image>"  # SGLang takes this for a Qwen placeholder, also where a user has merely written it
# What a video's one pad token expands to on the models that state each frame's time
_TIMED_FRAMES = re.compile(
    r"(?:<[\d.]+ seconds><\|vision_start\|><\|video_pad\|><\|vision_end\|>)+"
    r"|(?<=<\|begin_of_video\|>)(?:<\|begin_of_image\|><\|image\|><\|end_of_image\|>[\d.]+(?: seconds)?)+"
)
_CHARACTERS_A_TOKEN = 4
_CHARACTERS_A_FRAME = 30  # of the text that states a frame's time


@dataclass(frozen=True)
class ParsedPrompt:
    """A prompt with one pad token for each item."""

    text: str
    counts: Mapping[Kind, int]  # of its images and videos
    ids: list[int] | None = None  # the same as ids, if the client's own are to be kept
    sent_runs: list[int] | None = (
        None  # the length of each run of pad tokens, if the client has expanded them
    )
    sent_expanded_ids: list[int] | None = None  # such a client's own ids, if they are to be kept
    has_bare_pads: bool = False  # whether a pad token lacks the start token by which SGLang finds an item
    fixes: frozenset[str] = frozenset()  # the fixes that have acted on it

    @property
    def is_expanded(self) -> bool:
        return self.sent_runs is not None


class ExpandedPrompt(NamedTuple):
    ids: np.ndarray
    spans: list[Spans]  # for each item, in the prompt's order
    fixes: frozenset[str]


def length_of(ctx: RequestContext) -> int:
    """Returns about how many characters the prompt has."""
    return len(ctx.prompt) if isinstance(ctx.prompt, str) else len(ctx.prompt) * _CHARACTERS_A_TOKEN


# Parsing


def parse(ctx: RequestContext) -> ParsedPrompt | None:
    """Returns the parsed prompt, or None to leave it to SGLang.

    That is so if its placeholders do not match its media, or if it has `<image>`, expanded pad tokens or ids
    that tokenise differently, and the fix for that is off.
    """
    if isinstance(ctx.prompt, str):
        text, sent_ids = ctx.prompt, None
    else:
        text, sent_ids = ctx.state.tokenizer.decode(ctx.prompt), ctx.prompt
    parsed = _resolve_image_tags(ctx, ParsedPrompt(text, ctx.counts), sent_ids)
    if parsed is None:
        return None
    if short_text := collapsed(ctx.family, parsed.counts, parsed.text):
        parsed = _from_expanded(ctx, parsed, short_text, sent_ids)
    elif sent_ids:
        parsed = _with_sent_ids(ctx, parsed, sent_ids)
    if parsed is None or not _has_one_placeholder_each(ctx, parsed):
        return None
    return replace(parsed, has_bare_pads=_has_bare_pads(ctx, parsed))


def collapsed(family: ModelFamily, counts: Mapping[Kind, int], text: str) -> str | None:
    """Returns the text with one pad token for each item, or None unless the client has expanded them."""
    if all(text.count(family.pad_token(kind)) <= number for kind, number in counts.items()):
        return None
    short_text = _TIMED_FRAMES.sub(family.pad_token("video"), _runs_of_pads(family).sub(r"\1", text))
    if all(short_text.count(family.pad_token(kind)) == number for kind, number in counts.items()):
        return short_text
    return None


def _runs_of_pads(family: ModelFamily) -> re.Pattern[str]:
    return re.compile(rf"({re.escape(family.pad_token('image'))}|{re.escape(family.pad_token('video'))})\1*+")


def _resolve_image_tags(
    ctx: RequestContext, parsed: ParsedPrompt, sent_ids: list[int] | None
) -> ParsedPrompt | None:
    """Returns the prompt with `<image>` as text or as a placeholder, or None to leave it to SGLang."""
    family = ctx.family
    if (
        not family.stock_takes_image_tag
        or _IMAGE_TAG not in parsed.text
        or (sent_ids and ctx.is_artifact_path)
    ):
        return parsed
    has_fix = "image_tag" in ctx.switches
    placeholders = _runs_of_pads(family).sub(r"\1", parsed.text).count(family.placeholder("image"))
    if placeholders == parsed.counts["image"]:  # no image needs the tag, so it is the user's text
        return replace(parsed, fixes=frozenset({"image_tag"})) if has_fix else None
    if sent_ids or not (has_fix or ctx.is_artifact_path):
        return None
    parsed = replace(parsed, text=parsed.text.replace(_IMAGE_TAG, family.placeholder("image")))
    if ctx.is_artifact_path:
        return parsed
    # Stock's general path counts the tag as a placeholder, and then leaves the image out.
    return replace(parsed, fixes=frozenset({"image_tag"}))


def _from_expanded(
    ctx: RequestContext, parsed: ParsedPrompt, short_text: str, sent_ids: list[int] | None
) -> ParsedPrompt | None:
    if ctx.is_artifact_path and not sent_ids:
        return replace(parsed, text=short_text)  # stock does this too, and checks no length
    if "expanded_ids" not in ctx.switches:
        return None
    runs = [len(run[0]) // len(run[1]) for run in _runs_of_pads(ctx.family).finditer(parsed.text)]
    keeps_ids = _stock_keeps_ids(ctx) or "own_ids" in ctx.switches
    return replace(
        parsed,
        text=short_text,
        sent_runs=runs,
        sent_expanded_ids=sent_ids if keeps_ids else None,
        fixes=parsed.fixes | {"expanded_ids"},
    )


def _with_sent_ids(ctx: RequestContext, parsed: ParsedPrompt, sent_ids: list[int]) -> ParsedPrompt | None:
    """Returns the prompt with the ids to use.

    Stock mostly decodes a client's ids and tokenises them again.
    """
    if _stock_keeps_ids(ctx):
        return replace(parsed, ids=sent_ids)
    stocks_ids = _encode(ctx, parsed.text)
    if stocks_ids == sent_ids:
        return replace(parsed, ids=sent_ids)
    if "own_ids" in ctx.switches:
        return replace(parsed, ids=sent_ids, fixes=parsed.fixes | {"own_ids"})
    return replace(parsed, ids=stocks_ids) if parsed.counts["video"] else None


def _stock_keeps_ids(ctx: RequestContext) -> bool:
    if ctx.is_artifact_path:
        return True
    # On its general path stock counts an image's tokens without the server's settings.
    if (
        ctx.media["video"]
        or ctx.sglang_processor.image_config
        or not ctx.family.stock_keeps_ids_beside_images
    ):
        return False
    flag = getattr(upstream.load(upstream.Environment).envs, "SGLANG_MM_AVOID_RETOKENIZE", None)
    return flag is not None and flag.get()


def _has_one_placeholder_each(ctx: RequestContext, parsed: ParsedPrompt) -> bool:
    family = ctx.family
    text = parsed.text
    for kind, number in parsed.counts.items():
        pad = family.pad_token(kind)
        needs_marks = kind in family.kinds_that_need_marks and not (ctx.is_artifact_path and parsed.ids)
        if text.count(family.placeholder(kind) if needs_marks else pad) != number:
            return False
        if number == 0:
            continue
        if text.count(pad) != number or pad + pad in text:
            return False
        if parsed.ids and parsed.ids.count(family.pad_id(kind)) != number:
            return False
    return family.has_sound_marks(text, parsed.counts)


def _has_bare_pads(ctx: RequestContext, parsed: ParsedPrompt) -> bool:
    family = ctx.family
    ids = parsed.sent_expanded_ids or parsed.ids
    for kind, number in parsed.counts.items():
        if number == 0 or (kind == "video" and family.states_times):  # each timed frame gets its own marks
            continue
        start_token, _ = family.record.marks[kind]
        if ids:
            pad_id = family.pad_id(kind)
            sound = (ctx.state.tokenizer.convert_tokens_to_ids(start_token), pad_id)
            if any(token == pad_id and before not in sound for before, token in pairwise([None, *ids])):
                return True
        elif parsed.text.count(start_token + family.pad_token(kind)) != number:
            return True
    return False


def with_pages(ctx: RequestContext, parsed: ParsedPrompt, requests: Sequence[MediaRequest]) -> ParsedPrompt:
    """Returns the prompt with a placeholder for each page of a TIFF. A file's pages share its `index`."""
    pages = list(Counter(request.index for request in requests if request.kind == "image").values())
    start_token, end_token = ctx.family.record.marks["image"]
    pad = ctx.family.pad_token("image")
    first, *after_each_pad = parsed.text.split(pad)
    text = first
    for number, following in zip(pages, after_each_pad):
        text += pad + (end_token + start_token + pad) * (number - 1) + following

    ids = None
    if parsed.ids:
        pad_id = ctx.family.pad_id("image")
        further_page = [*ctx.state.tokenizer.convert_tokens_to_ids([end_token, start_token]), pad_id]
        remaining = iter(pages)
        ids = []
        for token in parsed.ids:
            ids.append(token)
            if token == pad_id:
                ids += further_page * (next(remaining) - 1)
    return replace(parsed, text=text, ids=ids, counts={**parsed.counts, "image": sum(pages)})


def item_order(ctx: RequestContext, parsed: ParsedPrompt) -> list[int]:
    """Returns the index of each placeholder's item, where the images count first and then the videos."""
    indices = {"image": count(), "video": count(parsed.counts["image"])}
    by_pad = {ctx.family.pad_token(kind): indices[kind] for kind, number in parsed.counts.items() if number}
    pads = re.findall("|".join(map(re.escape, by_pad)), parsed.text)
    return [next(by_pad[pad]) for pad in pads]


# Tokenising and expanding


def tokenize(ctx: RequestContext, parsed: ParsedPrompt) -> list[int] | None:
    """Returns the ids with one pad token for each item.

    Returns None if a video lacks its marks: the text of its first time may then join the text before it.
    """
    if parsed.ids:
        return parsed.ids
    if (
        ctx.family.states_times
        and parsed.text.count(ctx.family.placeholder("video")) != parsed.counts["video"]
    ):
        return None
    return _encode(ctx, parsed.text)


def _encode(ctx: RequestContext, text: str) -> list[int]:
    tokenizer = ctx.state.tokenizer
    adds_special_tokens = getattr(ctx.request, "embedding_add_special_tokens", None)
    if adds_special_tokens is None:
        bos = tokenizer.bos_token
        has_bos = bos and isinstance(ctx.prompt, str) and ctx.prompt.startswith(bos)
        adds_special_tokens = not (has_bos and ctx.sglang_processor._tokenizer_auto_adds_specials)
    return tokenizer.encode(text, add_special_tokens=adds_special_tokens)


def length_to_expand(ctx: RequestContext, short_ids: list[int] | None, items: Sequence[ItemMetadata]) -> int:
    """Returns about how many characters `expand` must still tokenise."""
    length = length_of(ctx) if short_ids is None else 0
    if ctx.family.states_times:
        length += _CHARACTERS_A_FRAME * sum(len(item.timestamps) for item in items)
    return length


def expand(
    ctx: RequestContext, parsed: ParsedPrompt, short_ids: list[int] | None, items: Sequence[ItemMetadata]
) -> ExpandedPrompt:
    """Returns the final ids and each item's spans. `items` are in the prompt's order.

    A tokenizer cuts a text at its special tokens first, so a run of pad tokens need not be tokenised.
    """
    family = ctx.family
    patches_a_token = family.hf_processor.image_processor.merge_size**2
    # An item is one run of pad tokens, but a video whose times are stated has a run for each time step.
    runs_per_item = [item.grid[0] if _states_times(family, item) else 1 for item in items]
    runs = []
    for item, number in zip(items, runs_per_item):
        runs += [item.num_patches // patches_a_token // number] * number
    pad_ids = list({family.pad_id(family.frames_kind if item.kind == "video" else "image") for item in items})

    ids = np.array(_with_times(ctx, parsed, short_ids, items), np.int64)
    is_pad = np.isin(ids, pad_ids)
    if is_pad.sum() != len(runs):
        raise ValueError(
            f"The prompt has {is_pad.sum()} media placeholders in its tokens, and needs {len(runs)}."
        )
    if not all(runs):
        raise ValueError("An image or a video is so thin that nothing of it is left after resizing.")
    repeats = np.ones_like(ids)
    repeats[is_pad] = runs
    ids = ids.repeat(repeats)

    _check_sent_runs(parsed, runs)
    fixes = parsed.fixes
    if parsed.sent_expanded_ids is not None and ids.tolist() != parsed.sent_expanded_ids:
        ids = np.array(parsed.sent_expanded_ids, np.int64)
        if not _stock_keeps_ids(ctx):
            fixes |= {"own_ids"}

    pad_positions = np.flatnonzero(np.isin(ids, pad_ids))
    starts = pad_positions[np.cumsum([0, *runs[:-1]])].tolist()
    spans = iter((start, start + run - 1) for start, run in zip(starts, runs))
    return ExpandedPrompt(ids, [[next(spans) for _ in range(number)] for number in runs_per_item], fixes)


def _states_times(family: ModelFamily, item: ItemMetadata) -> bool:
    return item.kind == "video" and family.states_times


def _with_times(
    ctx: RequestContext, parsed: ParsedPrompt, short_ids: list[int] | None, items: Sequence[ItemMetadata]
) -> list[int]:
    """Returns the ids with one pad token for each run, and with the text that states the frames' times."""
    family = ctx.family
    texts = [_timed_frames(family, item) for item in items if _states_times(family, item)]
    remaining = iter(texts)
    if short_ids is None:
        return _encode(
            ctx, re.sub(re.escape(family.pad_token("video")), lambda _: next(remaining), parsed.text)
        )
    if not texts:
        return short_ids
    video_pad_id = family.pad_id("video")
    ids: list[int] = []
    start = 0
    for text in texts:
        position = short_ids.index(video_pad_id, start)
        ids += short_ids[start:position]
        ids += ctx.state.tokenizer.encode(text, add_special_tokens=False)
        start = position + 1
    return ids + short_ids[start:]


def _timed_frames(family: ModelFamily, item: ItemMetadata) -> str:
    """Returns transformers' text for the video, with one pad token for each time step."""
    merge = family.hf_processor.video_processor.merge_size
    # At one frame a second, a frame's index is its time.
    metadata = VideoMetadata(len(item.timestamps), fps=1.0, frames_indices=list(item.timestamps))
    inputs = {"video_grid_thw": np.array([[item.grid[0], merge, merge]]), "video_metadata": [metadata]}
    return family.hf_processor.replace_video_token(inputs, 0)


def _check_sent_runs(parsed: ParsedPrompt, runs: list[int]) -> None:
    if parsed.sent_runs is not None and parsed.sent_runs != runs:
        raise ValueError(
            f"The prompt has {sum(parsed.sent_runs)} media tokens in {len(parsed.sent_runs)} run(s), "
            f"where this server makes {sum(runs)} in {len(runs)}. "
            "Use the server's processor settings, or one pad token for each item."
        )
