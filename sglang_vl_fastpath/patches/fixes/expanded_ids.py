"""RL clients send the ids that transformers' processor made, with all their pad tokens, and the media too."""

import re
from itertools import groupby

from sglang_vl_fastpath.media.placeholders import shorten
from sglang_vl_fastpath.patches import upstream
from sglang_vl_fastpath.patches.fixes.call import Call

# What a video's one pad token becomes, where that is more than a run of it
_TIMED_FRAMES = re.compile(
    r"(?:<[\d.]+ seconds><\|vision_start\|><\|video_pad\|><\|vision_end\|>)+"
    r"|(?<=<\|begin_of_video\|>)(?:<\|begin_of_image\|><\|image\|><\|end_of_image\|>[\d.]+(?: seconds)?)+"
)
_HINT = (
    "The prompt's pad tokens are already expanded. "
    "Send one for each image and video, or start the server with +expanded_ids."
)


def collapse(call: Call) -> None:
    given = {kind: len(some) for kind, some in call.media.items()}
    if call.preprocessed or all(call.pads_in_the_prompt(kind) <= count for kind, count in given.items()):
        return
    if isinstance(call.prompt, str) and call.goes_image_by_image:
        return  # stock shortens these itself
    before, call.prompt = call.prompt, _collapsed(call)
    is_expanded = all(call.pads_in_the_prompt(kind) == count for kind, count in given.items())
    if is_expanded and call.patch.corrects("expanded_ids"):
        call.expected_runs = (
            list(shorten(before, map(call.pad, given)).runs)
            if isinstance(before, str)
            else call.runs_in(before)
        )
    else:
        call.prompt, call.hint = before, _HINT if is_expanded else call.hint


def check(call: Call, output: upstream.Output) -> None:
    if call.expected_runs is not None and (made := call.runs_in(output.input_ids)) != call.expected_runs:
        raise ValueError(
            f"The prompt has {sum(call.expected_runs)} media tokens in {len(call.expected_runs)} run(s), "
            f"where this server makes {sum(made)} in {len(made)}. "
            "Use the server's processor settings, or one pad token for each item."
        )


def _collapsed(call: Call) -> str | list[int]:
    prompt = call.prompt
    if isinstance(prompt, list):
        pads = list(map(call.pad_id, call.media))
        prompt = [one for token, run in groupby(prompt) for one in ([token] if token in pads else run)]
        if not call.media["video"]:  # for images alone, stock keeps the client's own tokens
            return prompt
        prompt = call.processor.tokenizer.decode(prompt)
    return _TIMED_FRAMES.sub(call.pad("video"), shorten(prompt, map(call.pad, call.media)).text)
