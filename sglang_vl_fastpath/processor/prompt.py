"""A request's prompt: whether it has one placeholder for each item, and its ids once those are filled."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from operator import countOf
from typing import Any, NamedTuple

import numpy as np
from transformers.video_utils import VideoMetadata

from sglang_vl_fastpath.processor.cache.entries import Part
from sglang_vl_fastpath.processor.family import Family

Spans = list[tuple[int, int]]  # the first and the last token of each run of pads

_TAG = "<image>"  # which SGLang takes for a Qwen placeholder, also where a user has merely written it
# What a video's one pad token becomes, where that is more than a run of it
_TIMED_FRAMES = re.compile(
    r"(?:<[\d.]+ seconds><\|vision_start\|><\|video_pad\|><\|vision_end\|>)+"
    r"|(?<=<\|begin_of_video\|>)(?:<\|begin_of_image\|><\|image\|><\|end_of_image\|>[\d.]+(?: seconds)?)+"
)


class Context(NamedTuple):
    """What reading a prompt depends on."""

    family: Family
    tokenizer: Any  # which threads may share, since nobody changes its settings
    counts: Mapping[str, int]  # of the request's images and videos
    fixes: frozenset[str]  # those that are on
    is_short_way: bool  # whether SGLang would take its shorter way for images alone
    stock_keeps_ids: bool
    adds_special_tokens: bool

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=self.adds_special_tokens)


class Prompt(NamedTuple):
    text: str  # with one pad token for each item
    ids: list[int] | None = None  # the same, if the client's own are to be kept
    runs: list[int] | None = None  # the lengths of the runs of pads that the client has expanded
    expanded_ids: list[int] | None = None
    fixes: frozenset[str] = frozenset()  # that acted on it


def parse(context: Context, sent: str | list[int]) -> Prompt | None:
    """None for a prompt that is left to SGLang, which will refuse it or leave media out."""
    ids = sent if isinstance(sent, list) else None
    prompt = _without_tags(
        context, Prompt(sent if isinstance(sent, str) else context.tokenizer.decode(sent)), ids
    )
    if prompt and (short := collapsed(context.family, context.counts, prompt.text)):
        prompt = _from_expanded(context, prompt, short, ids)
    elif prompt and ids:
        prompt = _with_own_ids(context, prompt, ids)
    return prompt if prompt and _is_sound(context, prompt) else None


def collapsed(family: Family, counts: Mapping[str, int], text: str) -> str | None:
    """With one pad token for each item, if the client has expanded them as transformers does."""
    if all(text.count(family.pad(kind)) <= count for kind, count in counts.items()):
        return None
    short = _TIMED_FRAMES.sub(family.pad("video"), _runs_of_pads(family).sub(r"\1", text))
    return short if all(short.count(family.pad(kind)) == count for kind, count in counts.items()) else None


def _runs_of_pads(family: Family) -> re.Pattern[str]:
    return re.compile(rf"({re.escape(family.pad('image'))}|{re.escape(family.pad('video'))})\1*+")


def _without_tags(context: Context, prompt: Prompt, ids: list[int] | None) -> Prompt | None:
    if not context.family.takes_the_image_tag or _TAG not in prompt.text or (ids and context.is_short_way):
        return prompt
    marks, is_on = _marked_images(context.family, prompt.text), "image_tag" in context.fixes
    if marks == context.counts["image"]:
        return prompt._replace(fixes=frozenset({"image_tag"})) if is_on else None
    if ids or not (is_on or context.is_short_way):
        return None
    text = prompt.text.replace(_TAG, context.family.placeholder("image"))
    # Stock's general way counts the tag as a placeholder, and then leaves the image out.
    return Prompt(text, fixes=frozenset(() if context.is_short_way else {"image_tag"}))


def _marked_images(family: Family, text: str) -> int:
    return _runs_of_pads(family).sub(r"\1", text).count(family.placeholder("image"))


def _from_expanded(context: Context, prompt: Prompt, short: str, ids: list[int] | None) -> Prompt | None:
    if context.is_short_way and not ids:
        return prompt._replace(text=short)  # as stock does, which checks no count
    if "expanded_ids" not in context.fixes:
        return None
    runs = [len(run[0]) // len(run[1]) for run in _runs_of_pads(context.family).finditer(prompt.text)]
    own = ids if context.stock_keeps_ids or "own_ids" in context.fixes else None
    return Prompt(short, None, runs, own, prompt.fixes | {"expanded_ids"})


def _with_own_ids(context: Context, prompt: Prompt, ids: list[int]) -> Prompt | None:
    """Stock decodes them and tokenises the text again, which does not always give the same ids."""
    if context.stock_keeps_ids:
        return prompt._replace(ids=ids)
    again = context.encode(prompt.text)
    if again == ids:
        return prompt._replace(ids=ids)
    if "own_ids" in context.fixes:
        return prompt._replace(ids=ids, fixes=prompt.fixes | {"own_ids"})
    return prompt._replace(ids=again) if context.counts["video"] else None


def _is_sound(context: Context, prompt: Prompt) -> bool:
    family, text = context.family, prompt.text
    for kind, count in context.counts.items():
        pad = family.pad(kind)
        needs_marks = kind in family.needs_marks and not (context.is_short_way and prompt.ids)
        if text.count(family.placeholder(kind) if needs_marks else pad) != count:
            return False
        pads = prompt.ids.count(family.pad_id(kind)) if prompt.ids else text.count(pad)
        if count and (pads != count or text.count(pad) != count or pad * 2 in text):
            return False
    return family.has_sound_marks(text, context.counts)


def has_bare_pads(context: Context, prompt: Prompt) -> bool:
    """Whether a pad token lacks its start token, by which SGLang counts the items that get positions."""
    family, ids = context.family, prompt.expanded_ids or prompt.ids
    for kind, count in context.counts.items():
        if not count or (kind == "video" and family.states_times):  # whose stamps bring their own
            continue
        start = family.record.marks[kind][0]
        if ids:
            pair = context.tokenizer.convert_tokens_to_ids(start), family.pad_id(kind)
            marked = countOf(pairwise(ids), pair)
        else:
            marked = prompt.text.count(start + family.pad(kind))
        if marked != count:
            return True
    return False


def with_pages(context: Context, prompt: Prompt, pages: Sequence[int]) -> Prompt:
    """With a placeholder for each page. `pages` has their number for each of the request's images."""
    family = context.family
    start, end = family.record.marks["image"]
    if prompt.runs is not None:
        raise ValueError(
            f"An image is a TIFF with {max(pages)} pages, and the prompt's expanded pad tokens leave no room "
            "for them. Send one pad token for the file, or each page as an image of its own."
        )
    pad, counts = family.pad("image"), iter(pages)
    text = re.sub(re.escape(pad), lambda _: (end + start).join([pad] * next(counts)), prompt.text)
    if not prompt.ids:
        return prompt._replace(text=text)
    pad_id, counts, ids = family.pad_id("image"), iter(pages), []
    further = [*context.tokenizer.convert_tokens_to_ids([end, start]), pad_id]
    for token in prompt.ids:
        ids.append(token)
        if token == pad_id:
            ids += further * (next(counts) - 1)
    return prompt._replace(text=text, ids=ids)


def short_ids(context: Context, prompt: Prompt) -> list[int] | None:
    """With one pad token for each item. None where a video's first stamp may join the text before it."""
    family, videos = context.family, context.counts["video"]
    has_bare_videos = family.states_times and prompt.text.count(family.placeholder("video")) != videos
    return prompt.ids or (None if has_bare_videos else context.encode(prompt.text))


def order_of(context: Context, prompt: Prompt) -> list[int]:
    """The place of each placeholder's item, among the images and then the videos."""
    kinds = {context.family.pad(kind): kind for kind, count in context.counts.items() if count}
    places = {
        "image": iter(range(context.counts["image"])),
        "video": iter(range(context.counts["image"], 1 << 62)),
    }
    return [next(places[kinds[pad]]) for pad in re.findall("|".join(map(re.escape, kinds)), prompt.text)]


def filled(
    context: Context, prompt: Prompt, short: list[int] | None, parts: Sequence[Part]
) -> tuple[np.ndarray, list[Spans], frozenset[str]]:
    """The ids, the spans of each of `parts`, and the fixes that acted. These are in the prompt's order.

    A tokenizer cuts a text at its special tokens first, so a run of pads need not be tokenised.
    """
    family, merge = context.family, context.family.whole.image_processor.merge_size
    steps = [part.grid[0] if part.kind == "video" and family.states_times else 1 for part in parts]
    runs = [part.rows // merge**2 // count for part, count in zip(parts, steps) for _ in range(count)]
    pads = list({family.pad_id(family.frames_are if part.kind == "video" else "image") for part in parts})
    ids = np.array(_with_stamps(context, prompt, short, parts), np.int64)
    is_pad, repeats = np.isin(ids, pads), np.ones_like(ids)
    if is_pad.sum() != len(runs):
        raise ValueError(
            f"The prompt has {is_pad.sum()} media placeholders in its tokens, and needs {len(runs)}."
        )
    if not all(runs):
        raise ValueError("An image or a video is so thin that nothing of it is left after resizing.")
    repeats[is_pad] = runs
    ids, fixes = _as_the_client_expanded(context, prompt, ids.repeat(repeats), runs)
    firsts = np.flatnonzero(np.isin(ids, pads))[np.cumsum([0, *runs[:-1]])]
    spans = iter((int(first), int(first) + run - 1) for first, run in zip(firsts, runs))
    return ids, [[next(spans) for _ in range(count)] for count in steps], fixes


def _with_stamps(
    context: Context, prompt: Prompt, short: list[int] | None, parts: Sequence[Part]
) -> list[int]:
    """With one pad token for each image, and for each time step of a video whose times are stated."""
    family = context.family
    texts = iter([_stamps(family, part) for part in parts if part.kind == "video" and family.states_times])
    if short is None:
        return context.encode(re.sub(re.escape(family.pad("video")), lambda _: next(texts), prompt.text))
    if not (family.states_times and context.counts["video"]):
        return short
    ids: list[int] = []
    for is_pad, tokens in groupby(short, family.pad_id("video").__eq__):
        ids += context.tokenizer.encode(next(texts), add_special_tokens=False) if is_pad else tokens
    return ids


def _stamps(family: Family, part: Part) -> str:
    """transformers' text for the video, with one token a frame. At a rate of one, numbers are seconds."""
    merge = family.whole.video_processor.merge_size
    metadata = VideoMetadata(len(part.seconds), fps=1.0, frames_indices=list(part.seconds))
    inputs = {"video_grid_thw": np.array([[part.grid[0], merge, merge]]), "video_metadata": [metadata]}
    return family.whole.replace_video_token(inputs, 0)


def _as_the_client_expanded(
    context: Context, prompt: Prompt, ids: np.ndarray, runs: list[int]
) -> tuple[np.ndarray, frozenset[str]]:
    if prompt.runs is not None and prompt.runs != runs:
        raise ValueError(
            f"The prompt has {sum(prompt.runs)} media tokens in {len(prompt.runs)} run(s), "
            f"where this server makes {sum(runs)} in {len(runs)}. "
            "Use the server's processor settings, or one pad token for each item."
        )
    if prompt.expanded_ids is None or ids.tolist() == prompt.expanded_ids:
        return ids, prompt.fixes
    return np.array(prompt.expanded_ids, np.int64), prompt.fixes | (
        set() if context.stock_keeps_ids else {"own_ids"}
    )
